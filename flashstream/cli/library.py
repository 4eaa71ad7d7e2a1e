"""The commands that manage the library."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from flashstream.cli import options as o
from flashstream.cli import reports
from flashstream.errors import StoreError
from flashstream.utils.paths import expand_user_path
from flashstream.utils.sizes import format_size
from flashstream.utils.terminal import print_note, print_report

if TYPE_CHECKING:
    from flashstream.library.entries import LibraryEntry


def pull(
    model: Annotated[
        str, Argument(help="owner/name, with :QUANT or @REVISION, or its page's address.")
    ],
    quant: o.AnyQuant = None,
    draft: o.Draft = None,
    memory: o.Memory = None,
) -> None:
    """Fetch a model into the library, or a newer revision of it. Run it again to resume."""
    from flashstream.library import jobs, lookup, revisions
    from flashstream.library.entries import LibraryEntry
    from flashstream.library.stores import StoreHandle, make_request
    from flashstream.utils.hub_names import parse_hub_name

    flags = o.LoadFlags(memory)
    name = parse_hub_name(model)
    is_short_name = name and "/" not in name.repo and not expand_user_path(model).exists()
    if name and is_short_name and (alias := lookup.find_alias(model, quant)) and alias.source:
        is_directory_name = model == alias.entry.root.name
        revision = alias.hub_name.revision if is_directory_name else name.revision
        model, quant = str(alias.hub_name._replace(revision=revision)), alias.quant
    request = make_request(model, quant, flags.budget)
    plan_options = flags.to_planner_options() if memory else None
    root, source, is_unchanged = jobs.pull_model(request, plan_options)
    if draft:
        with StoreHandle(root) as store:
            store.add_draft(draft, verify=True)
    if source:
        revisions.supersede_older_stores(source, root)
    entry = LibraryEntry(root)
    names = (alias.name for alias in entry.aliases if alias.source == source or not source)
    display_name = next(names)
    state = "up to date" if is_unchanged else "ready"
    print_report(f"{display_name} is {state}. To talk to it: flashstream chat {display_name}")


def _describe_entry(entry: "LibraryEntry") -> dict[str, Any]:
    from flashstream.checkpoint.provenance import is_verified
    from flashstream.library import usage_locks
    from flashstream.store.manifest import DRAFT

    last_used = datetime.fromtimestamp(usage_locks.get_last_used_time(entry)).astimezone()
    return {
        "name": entry.names[0],
        "names": entry.names,
        "size_bytes": entry.measure_disk_bytes(),
        "quant": entry.info.get("quant"),
        "last_used": last_used.isoformat(timespec="seconds"),
        "draft": entry.parts[DRAFT].info["name"] if DRAFT in entry.parts else None,
        "commit": entry.source and entry.source["commit"],
        "verified": is_verified(entry.info) if entry.parts else None,
        "problem": entry.error_state,
        "path": str(entry.root),
    }


def list_models(as_json: o.Json = False) -> None:
    """Show the models in the library."""
    from flashstream.library.entries import list_entries

    models = [_describe_entry(entry) for entry in list_entries()]
    models.sort(key=lambda model: model["last_used"], reverse=True)
    if as_json:
        print(json.dumps({"models": models}))
    elif models:
        print_report(reports.format_library(models))
        if any(model["verified"] is False for model in models):
            print_note(
                "An unverified store was never checked against the Hub's SHA-256. "
                "`flashstream pull OWNER/NAME` checks it."
            )
    else:
        print_note("The library is empty. `flashstream pull NAME` fetches a model.")


def rm(
    model: Annotated[
        str,
        Argument(
            help="As `list` shows it, or its short name.", autocompletion=o.complete_model_names
        ),
    ],
    quant: o.AnyQuant = None,
) -> None:
    """Remove a model from the library. A store with several names is deleted with the last."""
    from flashstream.library import lookup, revisions
    from flashstream.library.entries import LibraryEntry

    aliases = lookup.list_aliases()
    if not (matches := lookup.match_name(model, quant, aliases)):
        if similar := lookup.match_prefix(model, quant, aliases):
            raise StoreError(
                f"{model} is not in the library, as rm takes only complete names, such as "
                + lookup.describe_choices(similar)
            )
        raise StoreError(f"{model} is not in the library, which is all that rm removes from")
    entry = matches[0].entry
    if model != entry.root.name:
        matches = lookup.filter_if_any(matches, lambda alias: alias.name.lower() == model.lower())
        matches = lookup.filter_if_any(matches, lambda alias: alias.name == model)
        if len({(alias.name, alias.entry) for alias in matches}) > 1:
            raise lookup.make_ambiguity_error(model, matches)
    name, entry = matches[0].name, matches[0].entry
    freed_bytes = 0 if entry.root.is_symlink() else entry.measure_disk_bytes()
    if revisions.remove_aliases(matches):
        print_report(f"Removed {name}, which frees {format_size(freed_bytes)}.")
    else:
        other_names = ", ".join(LibraryEntry(entry.root).names)
        print_report(f"Removed the name {name}. Its store stays, as {other_names}.")
