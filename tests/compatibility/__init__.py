"""Programs and files of release 0.1.0. See README.md before you change anything here."""
