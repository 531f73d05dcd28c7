"""From a target's name to its backend."""

from modal_resources.backend import Backend
from modal_resources.local import LocalBackend
from modal_resources.settings import Settings


def open_backend(settings: Settings) -> Backend:
    if settings.target == "local":
        return LocalBackend(settings.home_path)
    from modal_resources.cloud.backend import ModalBackend  # slow to import

    return ModalBackend(settings.home_path, settings.chosen_owner)


def has_modal_credentials() -> bool:
    from modal_resources.cloud.backend import has_credentials

    return has_credentials()
