"""What a reader is told about a model beyond its scores. None of it enters a key, and `verify` does not check it."""

from typing import Annotated

from pydantic import BaseModel, StringConstraints

type Link = Annotated[str, StringConstraints(pattern=r"^(https?://\S+)?$")]
"""Only web addresses, since other schemes could run a script when a reader clicks."""


class Description(BaseModel, frozen=True):
    name: str = ""
    """What the tables call the model. Those named `ARM, seed N` are ranked as one arm."""
    arm_key: str = ""
    """A key of a study's training options apart from the seed. It tells apart arms that have the same name."""
    about: str = ""
    paper: str = ""
    link: Link = ""
    training: str = ""
    train_command: str = ""
    caveats: list[str] = []
    """What limits the study that the model belongs to."""

    def updated(self, other: Description) -> Description:
        """This description, with the fields that the other one fills in."""
        return self.model_copy(update=other.model_dump(exclude_defaults=True))
