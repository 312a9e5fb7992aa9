"""A bundle is a folder with a versioned, checksummed manifest; see docs/bundle.md. It opens without torch."""
