"""Shows a plan to people, as text and as a picture."""
