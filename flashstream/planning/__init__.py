"""Every decision about a run, as a pure function of the store, the options and the hardware."""
