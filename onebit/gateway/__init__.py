"""The HTTP front: guard, route, admit, relay."""
