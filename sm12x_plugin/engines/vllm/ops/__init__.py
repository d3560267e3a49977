"""The adapters between the engine's layers and our ops. A hook imports one when it is called."""
