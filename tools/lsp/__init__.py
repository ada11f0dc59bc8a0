"""The language server behind `lanec lsp`. Only `server.py` knows the protocol."""
