"""Plugs for engines. Import the one you need; none is imported with the package."""
