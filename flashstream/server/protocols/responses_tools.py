"""The tools of a Responses request. The model sees each as a plain function."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Discriminator, Field

from flashstream.chat.schemas.base import CUSTOM_INPUT, LenientModel, SchemaObject, ToolName
from flashstream.server.protocols.request_builder import create_function_tool, create_union
from flashstream.server.protocols.writer import Json

_DEFAULT_NAMESPACE = "functions"
_BY_TYPE = Discriminator("type")


class FunctionTool(LenientModel):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: SchemaObject | None = None
    strict: bool | None = None


class InputFormat(LenientModel):
    syntax: str = ""
    definition: str = ""


class CustomTool(LenientModel):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None

    @property
    def parameters(self) -> Json:
        text = {"type": "string"}
        if self.format and self.format.definition:
            grammar = self.format
            text["description"] = f"It follows this {grammar.syntax} grammar:\n{grammar.definition}"
        return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


class NamespaceTool(LenientModel):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: list[Annotated[FunctionTool | CustomTool, _BY_TYPE]] = Field(fail_fast=True)


class SearchTool(LenientModel):
    """Codex offers these to every model. This server cannot run them, so prompts omit them."""

    type: Literal[
        "tool_search",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
    ]


ResponsesTool = Annotated[FunctionTool | CustomTool | NamespaceTool | SearchTool, _BY_TYPE]
# A built-in tool that an input item adds is omitted, as the client would send it in every turn.
HistoryTool = Annotated[LenientModel, create_union(FunctionTool, CustomTool, NamespaceTool)]


class ToolReference(LenientModel):
    type: str
    name: str = ""
    namespace: str | None = None


class ToolEntry(LenientModel):
    definition: HistoryTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(LenientModel):
    replace: list[ToolEntry] | None = None
    add: list[ToolEntry] = Field(default=[], fail_fast=True)
    remove: list[ToolReference] = Field(default=[], fail_fast=True)


class ToolIdentity(NamedTuple):
    """A tool's name and kind in the client's protocol."""

    name: str
    namespace: str | None
    is_custom: bool


def qualify_name(name: str, namespace: str | None) -> str:
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


class ToolSet:
    """The tools that are available after the updates so far, by the name that the model calls."""

    def __init__(self) -> None:
        self.declared: dict[str, tuple[ToolIdentity, Json]] = {}
        self.enabled: set[str] = set()
        self._namespaces: defaultdict[str | None, set[str]] = defaultdict(set)

    def _add_tool(
        self,
        tool: FunctionTool | CustomTool,
        namespace: str | None = None,
        preface: str | None = None,
    ) -> None:
        name = qualify_name(tool.name, namespace)
        description = f"{preface}\n\n{tool.description or ''}" if preface else tool.description
        strict = tool.strict if isinstance(tool, FunctionTool) else None
        identity = ToolIdentity(tool.name, namespace, isinstance(tool, CustomTool))
        function = create_function_tool(name, description, tool.parameters, strict)
        self.declared[name] = identity, function
        self.enabled.add(name)
        self._namespaces[namespace].add(name)

    def add_tools(self, tools: Sequence[LenientModel]) -> None:
        for tool in tools:
            if isinstance(tool, NamespaceTool):
                for index, member in enumerate(tool.tools):
                    self._add_tool(member, tool.name, None if index else tool.description)
            elif isinstance(tool, FunctionTool | CustomTool):
                self._add_tool(tool)

    def _resolve_reference(self, reference: ToolReference) -> set[str]:
        if reference.type == "namespace":
            return self._namespaces[reference.name]
        return {qualify_name(reference.name, reference.namespace)}

    def apply_update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self.enabled.clear()
        for reference in update.remove:
            self.enabled -= self._resolve_reference(reference)
        for entry in (*(update.replace or ()), *update.add):
            if entry.definition:
                self.add_tools([entry.definition])
            elif entry.reference:
                self.enabled |= self._resolve_reference(entry.reference)
