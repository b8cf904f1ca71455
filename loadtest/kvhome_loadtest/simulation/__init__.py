"""A fleet on a virtual clock: the engine model, behind the router's own code or a peer's rule."""
