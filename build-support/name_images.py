"""name_images.py FILE REGISTRY TAG SERVICE...: points a kustomization at those services' images."""

import sys
from pathlib import Path

import yaml

HEADER = "# Where the nodes pull the images from. `make push` rewrites this file.\n"


def name_images(file: Path, registry: str, tag: str, services: list[str]) -> None:
    content = yaml.safe_load(file.read_bytes())
    images = {each["name"]: each for each in content["images"]}
    for name in (f"bayplan-{service}" for service in services):
        # Replaced whole: a digest left in the entry would win over the new tag.
        images[name] = {"name": name, "newName": f"{registry}/{name}", "newTag": tag}
    content["images"] = list(images.values())
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=200)
    file.write_text(HEADER + text)


if __name__ == "__main__":
    path, registry, tag, *services = sys.argv[1:]
    try:
        name_images(Path(path), registry, tag, services)
    except yaml.YAMLError as error:
        sys.exit(f"{path} is not valid YAML: {error}")
    except (KeyError, TypeError):
        sys.exit(f"{path} needs a list `images`, with a `name` in each entry")
