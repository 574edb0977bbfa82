"""Federation: admits other indexes as peers, and stores verified copies of their catalogues."""
