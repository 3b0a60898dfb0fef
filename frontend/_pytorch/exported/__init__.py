"""`from_torch`, and the module that it returns. `reading/exported/` makes the records that are defined here."""
