"""These modules present a plan as text, as JSON and as an HTML page."""
