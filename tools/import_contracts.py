"""A contract for import-linter: no package reaches into another's modules."""

from importlinter import Contract, ContractCheck, output


class FacesOnly(Contract):
    """An import from another package must name that package itself, and so goes through its `__init__`."""

    def check(self, graph, verbose):
        reaches = []
        for importer in sorted(graph.modules):
            for imported in sorted(graph.find_modules_directly_imported_by(importer)):
                _, *path = imported.split(".")
                if len(path) > 1 and importer.split(".")[1:2] != path[:1]:
                    reaches.append(f"{importer} imports {imported}. Import the name from guideloom.{path[0]}.")
        return ContractCheck(kept=not reaches, metadata={"reaches": reaches})

    def render_broken_contract(self, check):
        for reach in check.metadata["reaches"]:
            output.print_error(reach)
