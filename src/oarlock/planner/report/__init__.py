"""These modules present an offline study as text, as JSON and as an HTML page."""
