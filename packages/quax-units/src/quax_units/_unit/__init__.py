"""Static labels: units, their algebra, and their translation to and from pint."""
