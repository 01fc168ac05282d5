"""Integrations with host libraries, one folder for each. Importing this package imports none of those libraries."""
