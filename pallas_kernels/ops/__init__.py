"""A folder for each op: its public function, its reference, and its kernels."""
