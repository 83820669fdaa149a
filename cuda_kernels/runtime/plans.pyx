"""Loaded plans, and the templates that make one for new sizes without Python.

A template is a tape of core/symbols.py, with the places in a plan that its registers go to.
Templates of one op form a tree: where a guard fails, another with the same start goes on.
"""

cimport cython
from libc.math cimport isfinite, rint, sqrt
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy

from .programs import too_many

from .launch cimport Launch
from .programs cimport Step

cdef extern from *:
    """
    #include <math.h>
    #include <stdint.h>
    static double norm4(double a, double b) {
      volatile double x = (a * a) * (a * a), y = (b * b) * (b * b);  // rounded, as in Python
      return sqrt(sqrt(x + y));
    }
    static int bit_length(int64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }
    static int64_t multiplier(int64_t n) {
      return (int64_t)((((unsigned __int128)1 << (63 + bit_length(n - 1))) + n - 1) / n);
    }
    """
    double norm4(double a, double b) nogil
    int bit_length(int64_t n) nogil
    int64_t multiplier(int64_t n) nogil
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t *to) nogil
    bint subtract_overflows "__builtin_sub_overflow"(int64_t a, int64_t b, int64_t *to) nogil
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t *to) nogil

cdef enum:
    MOST_TEMPLATES = 1024  # in a tree
    LONGEST_TAPE = 8192  # as in symbols.py
    MOST_KEYS = 4  # likewise
    MEMORIES = 512  # of a template

cdef enum Code:
    CONSTANT, GUARD, ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, AND, OR, LEFT, RIGHT, BELOW, EQUAL
    LEAST, MOST, BITS, MULTIPLIER, TO_REAL, REAL_ADD, REAL_SUBTRACT, REAL_MULTIPLY, REAL_DIVIDE
    REAL_BELOW, REAL_EQUAL, REAL_LEAST, REAL_MOST, NORM, ROOT, ROUND
    KEY, RECALL, REMEMBER

cdef enum Kind:
    GRID, MAP_SIZE, MAP_STRIDE, MAP_BOX, MAP_OFFSET, WORKSPACE, LOW, HIGH

cdef int64_t EXACT = 1LL << 53  # up to which a float holds every integer


ctypedef union Register:
    int64_t whole
    double real


ctypedef struct Instruction:
    int code, a
    int64_t b


ctypedef struct Memory:
    Py_ssize_t at  # its RECALL, which is never the first instruction
    Register keys[MOST_KEYS]
    Register value


ctypedef struct Patch:
    int kind, launch, item, axis, source


cdef class Prepared:
    """The `Prepared` of dispatch/prepared.py, unpacked for speed."""

    def __init__(self, source, bytes key):
        cdef Checks *checks = &self.checks
        self.source, self.program, self.results = source, source.program, source.results
        checks.many, self.bounds = source.call.contract.returns_tuple, source.bounds or None
        checks.count, checks.warns = len(source.operands), bool(source.call.warnings)
        self.updates = source.updates or None
        if checks.count > MAX_OPERANDS:
            raise too_many(source.operation.name)
        self.key, self.key_data, self.key_size = key, key, len(key)
        for index, operand in enumerate(source.operands):
            checks.low[index], checks.high[index], checks.in_place[index] = operand
        for index, result in enumerate(self.results, checks.count - len(self.results)):
            checks.stand_ins[index] = result if type(result) is int else -1
        for checks.idle_count, scalar in enumerate(source.call.idle, 1):
            checks.idle[checks.idle_count - 1], checks.defaults[checks.idle_count - 1] = scalar


@cython.cdivision(True)
cdef inline bint step(int code, Register a, Register b, Register *to) noexcept:
    """Do an instruction as Python would, or return False if these registers cannot."""
    cdef int64_t rest
    if code == ADD:
        return not add_overflows(a.whole, b.whole, &to.whole)
    elif code == SUBTRACT:
        return not subtract_overflows(a.whole, b.whole, &to.whole)
    elif code == MULTIPLY:
        return not multiply_overflows(a.whole, b.whole, &to.whole)
    elif code == DIVIDE or code == MODULO:
        if b.whole <= 0:
            return False
        rest = a.whole % b.whole
        to.whole = a.whole / b.whole - (rest < 0) if code == DIVIDE else rest + (rest < 0) * b.whole
    elif code == AND:
        to.whole = a.whole & b.whole
    elif code == OR:
        to.whole = a.whole | b.whole
    elif code == LEFT:
        return 0 <= b.whole < 63 and not multiply_overflows(a.whole, 1LL << b.whole, &to.whole)
    elif code == RIGHT:
        to.whole = a.whole >> (b.whole & 63)
        return 0 <= b.whole < 64
    elif code == BELOW:
        to.whole = a.whole < b.whole
    elif code == EQUAL:
        to.whole = a.whole == b.whole
    elif code == LEAST:
        to.whole = min(a.whole, b.whole)
    elif code == MOST:
        to.whole = max(a.whole, b.whole)
    elif code == BITS:
        to.whole = bit_length(a.whole)
        return a.whole >= 0
    elif code == MULTIPLIER:
        to.whole = multiplier(max(a.whole, 2))
        return a.whole > 1
    elif code == TO_REAL:
        to.real = a.whole
        return -EXACT <= a.whole <= EXACT
    elif code == REAL_BELOW:
        to.whole = a.real < b.real
    elif code == REAL_EQUAL:
        to.whole = a.real == b.real
    elif code == ROUND:
        if not -EXACT <= a.real <= EXACT:
            return False
        to.whole = <int64_t>rint(a.real)
    else:
        if code == REAL_ADD:
            to.real = a.real + b.real
        elif code == REAL_SUBTRACT:
            to.real = a.real - b.real
        elif code == REAL_MULTIPLY:
            to.real = a.real * b.real
        elif code == REAL_DIVIDE:
            to.real = a.real / b.real
        elif code == REAL_LEAST:
            to.real = min(a.real, b.real)
        elif code == REAL_MOST:
            to.real = max(a.real, b.real)
        elif code == NORM:
            to.real = norm4(a.real, b.real)
        else:
            to.real = sqrt(a.real)
        return isfinite(to.real)
    return True


cdef bint write_field(char *to, int code, Register value) noexcept:
    """Store a number under its `struct` code, or return False if it does not fit."""
    cdef float real = value.real
    cdef int narrow = value.whole
    if code == b"q" or code == b"Q" or code == b"d":
        memcpy(to, &value, 8)
    elif code == b"f":
        memcpy(to, &real, 4)
        return isfinite(real)
    elif code == b"i" and narrow == value.whole:
        memcpy(to, &narrow, 4)
    else:
        return False
    return True


cdef class Template:
    cdef Prepared plan
    cdef bytes code
    cdef Patch *patches
    cdef Memory *memories  # once it has something to remember
    cdef Py_ssize_t length, patch_count
    cdef list results
    cdef dict forks  # by the place of a guard and the value that it met

    def __init__(self, Prepared plan, bytes code, list patches, list results):
        self.plan, self.code, self.results, self.forks = plan, code, results, {}
        self.length = len(code) // sizeof(Instruction)
        self.patches = <Patch *>malloc(sizeof(Patch) * (len(patches) + 1))
        if self.patches == NULL:
            raise MemoryError
        for kind, launch, item, axis, source in patches:
            self.patches[self.patch_count] = Patch(kind, launch, item, axis, source)
            self.patch_count += 1

    def __dealloc__(self):
        free(self.patches)
        free(self.memories)

    cdef Memory *memory(self, Register *keys) noexcept:
        """The one place for these keys. Close keys get different places."""
        cdef size_t index, mixed = 0
        if self.memories == NULL:
            self.memories = <Memory *>calloc(MEMORIES, sizeof(Memory))
        for index in range(MOST_KEYS):
            mixed = mixed * 34 + keys[index].whole
        return NULL if self.memories == NULL else self.memories + mixed % MEMORIES

    cdef Py_ssize_t run(self, Register *registers, Register *made, Py_ssize_t at) noexcept:
        """Go on from an instruction. Return where a guard fails, the length, or else -1."""
        cdef const Instruction *code = <const Instruction *><const char *>self.code
        cdef Memory *memory
        cdef Register *keys
        while at < self.length:
            if code[at].code == CONSTANT:
                made[at].whole = code[at].b
            elif code[at].code == GUARD:
                made[at] = registers[code[at].a]
                if made[at].whole != code[at].b:
                    return at
            elif code[at].code == KEY:
                made[at] = registers[code[at].a]
            elif code[at].code == RECALL:
                keys = made + at - MOST_KEYS
                memory = self.memory(keys)
                if memory and memory.at == at and not memcmp(memory.keys, keys, 8 * MOST_KEYS):
                    at += code[at].b
                    made[at] = memory.value
            elif code[at].code == REMEMBER:
                made[at], keys = registers[code[at].a], made + at - code[at].b - MOST_KEYS
                memory = self.memory(keys)
                if memory:
                    memory.at, memory.value = at - code[at].b, made[at]
                    memcpy(memory.keys, keys, 8 * MOST_KEYS)
            elif not step(code[at].code, registers[code[at].a], registers[code[at].b], made + at):
                return -1
            at += 1
        return self.length

    cdef Prepared fill(self, Register *registers, bytes key):
        cdef Prepared made = Prepared.__new__(Prepared)
        cdef Launch kernel = None
        cdef Py_ssize_t index, current = -1
        cdef Patch patch
        cdef int64_t value
        made.source, made.borrowed, made.bounds = self.plan.source, True, self.plan.bounds
        made.key, made.key_data, made.key_size = key, key, len(key)
        made.updates = self.plan.updates
        made.checks, made.program = self.plan.checks, self.plan.program.clone()
        for index in range(self.patch_count):
            patch = self.patches[index]
            value = registers[patch.source].whole
            if patch.launch != current:
                current = patch.launch
                kernel = (<Step>made.program.later[current - 1] if current
                          else made.program.first).kernel
            if patch.kind == GRID:
                if not 0 < value < (1LL << 16 if patch.item else 1LL << 31):
                    return None
                (&kernel.config.gridDimX if patch.item == 0 else
                 &kernel.config.gridDimY if patch.item == 1 else &kernel.config.gridDimZ)[0] = value
            elif patch.kind == MAP_SIZE:
                kernel.maps[patch.item].sizes[patch.axis] = value
            elif patch.kind == MAP_STRIDE:
                kernel.maps[patch.item].strides[patch.axis] = value
            elif patch.kind == MAP_BOX:
                kernel.maps[patch.item].box[patch.axis] = value
            elif patch.kind == MAP_OFFSET:
                kernel.maps[patch.item].offset = value
            elif patch.kind == WORKSPACE:
                made.program.spaces[patch.item].size = value
            elif patch.kind == LOW:
                made.checks.low[patch.item] = value
            elif patch.kind == HIGH:
                made.checks.high[patch.item] = value
            elif not write_field(
                <char *>kernel.params_data + patch.item, patch.kind, registers[patch.source]
            ):
                return None
        made.program.lay_out()
        results = []
        for result, places in zip(self.plan.results, self.results):
            if places is not None:
                sizes = [registers[<Py_ssize_t>place].whole for place in <tuple>places]
                result = tuple(sizes[1:]), result[1], result[2], sizes[0]
            results.append(result)
        made.results = tuple(results)
        return made


cdef class Templates:
    """Those of an op's calls that differ only in sizes and strides."""

    cdef Prepared find(self, int64_t *variables, Py_ssize_t count, bytes key):
        cdef Template template = <Template>self.root
        cdef Py_ssize_t at = 0
        self.calls += 1
        if template is None:
            return None
        cdef Register *registers = <Register *>malloc(sizeof(Register) * (count + LONGEST_TAPE))
        if registers == NULL:
            raise MemoryError
        try:
            memcpy(registers, variables, sizeof(Register) * count)
            while template is not None:
                at = template.run(registers, registers + count, at)
                if at < 0:
                    break
                if at == template.length:
                    return template.fill(registers, key)
                template = <Template>template.forks.get((at, registers[count + at].whole))
                at += 1
            return None
        finally:
            free(registers)

    cdef bint wants_trace(self) noexcept:
        """Not for a first call, which may be the only one, nor while traces serve few others."""
        return self.calls > 1 and self.traces < min(64 + self.calls // 8, <int>MOST_TEMPLATES)

    cdef int add(self, Prepared plan, object traced) except -1:
        cdef Template known = <Template>self.root, new
        cdef const Instruction *ours
        cdef const Instruction *theirs
        cdef Py_ssize_t at = 0, common
        self.traces += 1
        if traced is None:
            return 0
        new = Template(plan, *traced)
        if known is None:
            self.root = new
            return 0
        ours = <const Instruction *><const char *>new.code
        while known is not new:
            theirs = <const Instruction *><const char *>known.code
            common = min(new.length, known.length)
            while at < common and memcmp(ours + at, theirs + at, sizeof(Instruction)) == 0:
                at += 1
            if at == common or ours[at].code != GUARD or memcmp(ours + at, theirs + at, 8) != 0:
                break  # another thread has added it, or these sizes overflowed a register
            known = <Template>known.forks.setdefault((at, ours[at].b), new)
        return 0
