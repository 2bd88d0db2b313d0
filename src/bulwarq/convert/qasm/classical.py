"""The classical part of an OpenQASM 3 program, run once with its inputs left as symbols."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from openqasm3 import ast

from bulwarq.convert.from_qiskit import MAX_GATES
from bulwarq.convert.qasm import values
from bulwarq.convert.qasm.values import MEASURED, Bits, calculate, integer, number
from bulwarq.errors import LimitError, UnsupportedError

MAX_STEPS = 5 * MAX_GATES


@dataclass
class Variable:
    """A value with its declared type. One without a type cannot be assigned to."""

    value: Any
    type: Any = None


class _Jump(Exception):  # noqa: N818
    """Leaves a block, with the class of the statement that did so and any value that it returns."""


class Interpreter:
    """Runs a node of the reference parser's tree through the method that bears the name of its class."""

    def __init__(self) -> None:
        self.globals: dict[str, Variable] = {}
        self.scope = ChainMap(self.globals)
        self.subroutines: dict[str, ast.SubroutineDefinition] = {}
        self.line, self.n_steps, self.n_loops = 1, 0, 0
        self.has_rounded = False  # whether a division in a loop has dropped a remainder

    def run_program(self, program: ast.Program) -> None:
        """Run to the end. After an error, `line` is that of the statement at fault."""
        try:
            self.run(program.statements, self.scope)
        except _Jump as jump:
            if jump.args[0] is not ast.EndStatement:
                raise ValueError("there is no loop or subroutine to leave") from None

    def run(self, statements: Iterable[Any], scope: ChainMap[str, Variable]) -> None:
        """Run a block in a scope."""
        outer, line, self.scope = self.scope, self.line, scope
        try:
            for statement in statements:
                self.line = statement.span.start_line
                self.spend(1)
                self.visit(statement)
        finally:
            self.scope = outer
        self.line = line

    def visit(self, node: Any) -> Any:
        """Run a statement, or return the value of an expression."""
        method: Callable[[Any], Any] | None = getattr(self, f"visit_{type(node).__name__}", None)
        if method is None:
            raise UnsupportedError(
                f"a {type(node).__name__} cannot be imported. Write the circuit without it"
            )
        return method(node)

    def spend(self, n_steps: int) -> None:
        """Count work, so that a program with few gates cannot run for ever."""
        self.n_steps += n_steps
        if self.n_steps > MAX_STEPS:
            raise LimitError(
                f"the program takes more than {MAX_STEPS:,} steps, and an import takes up to "
                f"{MAX_GATES:,} gates. Shorten its loops and arrays"
            )

    def declare(self, name: str, value: Any, declared_type: Any = None) -> None:
        """Add a name to the innermost scope."""
        if name in self.scope.maps[0]:
            raise ValueError(f"{name!r:.40} is already defined")
        self.scope[name] = Variable(value, declared_type)

    def size(self, node: Any) -> int:
        """Return the declared size of a register or an array."""
        if (size := integer(self.visit(node))) < 0:
            raise ValueError(f"a size is {size}")
        return size

    def filled(self, dimensions: Sequence[Any], element: Callable[[str], Any]) -> Any:
        """Build an array. `element` is given the indices as text, such as `[0][1]`."""
        shape = [self.size(dimension) for dimension in dimensions]
        self.spend(5 * math.prod(max(size, 1) for size in shape))

        def part(indices: str, rest: list[int]) -> Any:
            return [part(f"{indices}[{i}]", rest[1:]) for i in range(rest[0])] if rest else element(indices)

        return part("", shape)

    def _typed(self, value: Any, declared: Any) -> Any:
        if isinstance(declared, ast.ArrayType):
            return self._array(value, declared.base_type, [self.size(size) for size in declared.dimensions])
        if isinstance(declared, ast.ArrayReferenceType):
            return value
        width = None if getattr(declared, "size", None) is None else self.size(declared.size)
        if isinstance(declared, ast.BitType):
            self.spend(width or 0)
        return values.converted(value, type(declared).__name__, width)

    def _array(self, value: Any, base: Any, shape: list[int]) -> Any:
        if not shape:
            return self._typed(value, base)
        if not isinstance(value, list) or len(value) != shape[0]:
            raise ValueError(f"an array of {shape[0]} values is needed")
        self.spend(len(value))
        return [self._array(part, base, shape[1:]) for part in value]

    # Expressions

    def _literal(self, node: Any) -> Any:
        return node.value

    visit_IntegerLiteral = visit_FloatLiteral = visit_BooleanLiteral = visit_BitstringLiteral = _literal

    def visit_ImaginaryLiteral(self, node: ast.ImaginaryLiteral) -> complex:
        return node.value * 1j

    def visit_ArrayLiteral(self, node: ast.ArrayLiteral | ast.DiscreteSet) -> list[Any]:
        return [self.visit(value) for value in node.values]

    visit_DiscreteSet = visit_ArrayLiteral

    def visit_RangeDefinition(self, node: ast.RangeDefinition) -> slice:
        parts = (node.start, node.end, node.step)
        return slice(*(None if part is None else integer(self.visit(part)) for part in parts))

    def visit_Identifier(self, node: ast.Identifier) -> Any:
        if node.name in self.scope:
            return self.scope[node.name].value
        if node.name not in values.CONSTANTS:
            raise ValueError(f"{node.name!r:.40} is not defined")
        return values.CONSTANTS[node.name]

    def visit_IndexExpression(self, node: ast.IndexExpression) -> Any:
        return self._picked(self.visit(node.collection), self._indices(node.index))

    def visit_IndexedIdentifier(self, node: ast.IndexedIdentifier) -> Any:
        value = self.visit(node.name)
        for index in node.indices:
            value = self._picked(value, self._indices(index))
        return value

    def _rounded(self, node: Any) -> Any:
        """Evaluate an index or a cast, where a whole number is plainly meant."""
        before, value = self.has_rounded, self.visit(node)
        self.has_rounded = before
        return value

    def _indices(self, index: Any) -> list[Any]:
        if isinstance(index, ast.DiscreteSet):
            return [[integer(value) for value in self._rounded(index)]]
        return [value if isinstance(value, slice) else integer(value) for value in map(self._rounded, index)]

    def _picked(self, value: Any, indices: list[Any]) -> Any:
        if not indices:
            return value
        if not isinstance(value, list):
            raise TypeError("only a register or an array takes an index")
        places = values.positions(indices[0], len(value))
        if isinstance(places, int):
            return self._picked(value[places], indices[1:])
        self.spend(len(places))
        return type(value)(self._picked(value[place], indices[1:]) for place in places)

    def visit_Concatenation(self, node: ast.Concatenation) -> list[Any]:
        parts = [self.visit(node.lhs), self.visit(node.rhs)]
        joined = [item for part in parts for item in (part if isinstance(part, list) else [part])]
        self.spend(len(joined))
        return Bits(joined) if isinstance(parts[0], Bits) else joined

    def visit_SizeOf(self, node: ast.SizeOf) -> int:
        depth = 0 if node.index is None else min(self.size(node.index), 8)
        return len(self._picked(self.visit(node.target), [0] * depth))

    def visit_Cast(self, node: ast.Cast) -> Any:
        evaluate = self._rounded if isinstance(node.type, ast.IntType | ast.UintType) else self.visit
        return self._typed(evaluate(node.argument), node.type)

    def visit_UnaryExpression(self, node: ast.UnaryExpression) -> Any:
        return self._calculated(f"unary {node.op.name}", self.visit(node.expression))

    def visit_BinaryExpression(self, node: ast.BinaryExpression) -> Any:
        left = self.visit(node.lhs)
        if node.op.name in ("&&", "||"):
            is_settled = bool(number(left)) == (node.op.name == "||")
            return bool(number(left if is_settled else self.visit(node.rhs)))
        return self._calculated(node.op.name, left, self.visit(node.rhs))

    def _calculated(self, name: str, *operands: Any) -> Any:
        if name == "/" and all(isinstance(o, int) for o in operands):
            name = "//"
            self.has_rounded |= self.n_loops > 0 and operands[0] % (operands[1] or 1) != 0
        result = calculate(name, *operands)
        self.spend(getattr(result, "n_terms", 0) // 10)
        return result

    def visit_FunctionCall(self, node: ast.FunctionCall) -> Any:
        name, arguments = node.name.name, [self.visit(argument) for argument in node.arguments]
        if name not in self.subroutines:
            return self._calculated(name, *arguments)
        subroutine, scope = self.subroutines[name], ChainMap({}, self.globals)
        if len(arguments) != len(subroutine.arguments):
            raise TypeError(f"{name!r:.40} takes {len(subroutine.arguments)} arguments, not {len(arguments)}")
        for declared, value in zip(subroutine.arguments, arguments, strict=True):
            kind = getattr(declared, "type", None)  # qubits have none
            scope[declared.name.name] = Variable(self._typed(value, kind) if kind else value, kind)
        line = self.line
        try:
            self.run(subroutine.body, scope)
        except _Jump as jump:
            if jump.args[0] is not ast.ReturnStatement:
                raise
            self.line = line
            return self._typed(jump.args[1], subroutine.return_type) if subroutine.return_type else None
        return None

    # Statements

    def visit_ExpressionStatement(self, node: ast.ExpressionStatement) -> None:
        self.visit(node.expression)

    def visit_SubroutineDefinition(self, node: ast.SubroutineDefinition) -> None:
        if self.subroutines.setdefault(node.name.name, node) is not node:
            raise ValueError(f"{node.name.name!r:.40} is already defined")

    def visit_ClassicalDeclaration(self, node: Any) -> None:
        if isinstance(node.type, ast.DurationType | ast.StretchType):  # time changes no state
            return
        if getattr(node, "init_expression", None) is not None:
            value = self._typed(self.visit(node.init_expression), node.type)
        elif isinstance(node.type, ast.BitType):
            value = self._typed(MEASURED, node.type)
        else:
            value = self.filled(getattr(node.type, "dimensions", ()), lambda _: None)
        self.declare(
            node.identifier.name, value, None if isinstance(node, ast.ConstantDeclaration) else node.type
        )

    visit_ConstantDeclaration = visit_ClassicalDeclaration

    def visit_ClassicalAssignment(self, node: ast.ClassicalAssignment) -> None:
        value = self.visit(node.rvalue)
        if node.op.name != "=":
            value = self._calculated(node.op.name[:-1], self.visit(node.lvalue), value)
        self.assign(node.lvalue, value)

    def assign(self, target: Any, value: Any) -> None:
        """Store a value in a variable, or in one of its elements."""
        name = target if isinstance(target, ast.Identifier) else target.name
        holder, variable = self.visit(name), self.scope.get(name.name)
        if variable is None or variable.type is None:
            raise TypeError(f"{name.name!r:.40} is a constant, an input or an alias, and cannot be changed")
        if name is target and not isinstance(variable.type, ast.ArrayReferenceType):
            variable.value = self._typed(value, variable.type)
            return
        indices = [one for index in getattr(target, "indices", ()) for one in self._indices(index)]
        if (
            not indices
            or not all(isinstance(i, int) for i in indices)
            or isinstance(self.visit(target), list)
        ):
            raise UnsupportedError("a part of an array is assigned at once. Assign one element at a time")
        element_type = getattr(variable.type, "base_type", ast.BitType(None))
        self._picked(holder, indices[:-1])[indices[-1]] = self._typed(value, element_type)

    def visit_CompoundStatement(self, node: ast.CompoundStatement) -> None:
        self.run(node.statements, self.scope.new_child())

    def visit_BranchingStatement(self, node: ast.BranchingStatement) -> None:
        self.run(
            node.if_block if number(self.visit(node.condition)) else node.else_block, self.scope.new_child()
        )

    def visit_ForInLoop(self, node: ast.ForInLoop) -> None:
        items = self.visit(node.set_declaration)
        if isinstance(items, slice):
            if items.start is None or items.stop is None:
                raise ValueError("the range of a loop needs a start and an end")
            step = 1 if items.step is None else items.step
            items = range(items.start, items.stop + (1 if step > 0 else -1), step)
        if not isinstance(items, list | range):
            raise TypeError("a loop runs over a range, a set or an array")
        if items[MAX_STEPS:]:
            self.spend(MAX_STEPS)
        name = node.identifier.name
        for item in items:
            if not self._pass(node.block, {name: Variable(self._typed(item, node.type), node.type)}):
                break

    def visit_WhileLoop(self, node: ast.WhileLoop) -> None:
        while number(self.visit(node.while_condition)) and self._pass(node.block, {}):
            pass

    def _pass(self, block: Sequence[Any], variables: dict[str, Variable]) -> bool:
        """Run a loop's body once, and say whether to go on."""
        self.spend(2)
        self.n_loops += 1
        try:
            self.run(block, self.scope.new_child(variables))
        except _Jump as jump:
            if jump.args[0] not in (ast.BreakStatement, ast.ContinueStatement):
                raise
            return jump.args[0] is ast.ContinueStatement
        finally:
            self.n_loops -= 1
        return True

    def _jump(self, node: Any) -> None:
        expression = getattr(node, "expression", None)
        raise _Jump(type(node), None if expression is None else self.visit(expression))

    visit_BreakStatement = visit_ContinueStatement = visit_ReturnStatement = visit_EndStatement = _jump
