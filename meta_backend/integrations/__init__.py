"""Drop-ins for other libraries. Each needs an optional extra."""
