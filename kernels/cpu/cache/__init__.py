"""The kernels that own an `ExpertCache`: lookup, eviction and the queue of reads."""
