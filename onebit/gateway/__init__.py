"""HTTP: the route table, callers, the APIs, the relay, records and the dashboard."""
