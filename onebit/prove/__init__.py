"""verify, bench, tune and qualify: HTTP clients of a real `onebit serve`."""
