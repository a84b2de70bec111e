"""How the syncer tends each server."""
