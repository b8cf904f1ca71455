"""An engine and a client that cost almost nothing, so that what is measured is the router."""
