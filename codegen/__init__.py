"""From a planned graph to machine code: the loop IR and the back ends. Internal."""
