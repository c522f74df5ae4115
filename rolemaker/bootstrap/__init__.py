"""From a plan to a connected context."""
