"""The name by which `hfd` imports the notes."""

from fetchsafe.stores.folder.notes import TOKEN_WARNING, hfd_files_with_token

__all__ = ["TOKEN_WARNING", "hfd_files_with_token"]
