"""The loop IR, which says what each kernel computes and leaves the schedule to a back end."""
