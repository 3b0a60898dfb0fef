"""What eager mode and tracing share: one dispatch, one view model and one record of history."""
