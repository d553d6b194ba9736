"""The journal (write-ahead log), `run.lvr`: encoding of transactions, and replay of records."""
