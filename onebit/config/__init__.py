"""The settings schema, profiles, YAML and folders."""
