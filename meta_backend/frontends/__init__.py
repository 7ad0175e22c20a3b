"""Translates other libraries' graphs into ours."""
