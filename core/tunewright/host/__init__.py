"""The plugin host: it finds plugins, and builds them from the settings."""
