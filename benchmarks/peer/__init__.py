"""The alternative that the broker is measured against."""
