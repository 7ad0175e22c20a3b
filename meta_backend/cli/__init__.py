"""The meta-backend command."""
