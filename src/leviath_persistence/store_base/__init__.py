"""The interface, listings, ids and attachments that both stores share."""
