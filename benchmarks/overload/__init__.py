"""More agents than the caches hold: the load, its figures, and Dynamo's programs."""
