/* Records calls. profiling/call_log.py does the same in Python, and says what the memory holds. */

#include "core.h"

typedef struct {
    double recorded, own_cpu, in_calls;
} Header;

typedef struct {
    double count, bytes, time, waited;
} Total;

typedef struct {
    double began, ended, waited, bytes, kind, ordinal, thread;
} Event;

struct CallLog {
    PyObject_HEAD
    PyObject *arrays; /* the constructor's arguments, which own the memory below */
    Header *header;
    Total *totals;
    const bool *is_call; /* for each kind */
    unsigned long thread;
    Event *events;
    size_t kinds, capacity, next;
    bool is_trace, is_profiled, is_closed;
};

static _Thread_local struct {
    double total, recorded; /* seconds: all, and those that some call has been charged with */
    double until;           /* when the latest ended */
} waits;

#define CPU_INTERVAL 200e-6 /* as in call_log.py */

static _Thread_local struct {
    double read_at, used;
} cpu;

/* The processor time that this thread has used since it last asked. */
static double cpu_used(double moment) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    double before = cpu.used;
    cpu.read_at = moment, cpu.used = time.tv_sec + time.tv_nsec * 1e-9;
    return before ? cpu.used - before : 0;
}

/* Reading the clock twice would add a fifth to a barrier, and the processor's counter takes less
 * than half as long. So the time is carried forward from a reading of the clock, for a millisecond
 * or so. It may then step back by some nanoseconds, which totals can bear and a trace cannot. */
static double log_time(CallLog *self) {
#if defined(__x86_64__)
    enum { CARRIED = 1 << 21, UNDISTURBED = 1 << 11 }; /* ticks */
    static struct {
        uint64_t ticks;
        double time, per_tick;
    } last; /* guarded by the GIL */
    if (self->is_trace)
        return now();
    uint64_t ticks = __builtin_ia32_rdtsc(), passed = ticks - last.ticks;
    if (passed < CARRIED)
        return last.per_tick ? last.time + passed * last.per_tick : now();
    double time = now(), per_tick = (time - last.time) / passed;
    if (__builtin_ia32_rdtsc() - ticks < UNDISTURBED) {
        bool is_credible = last.ticks && 1e-10 < per_tick && per_tick < 1e-8;
        last.ticks = ticks, last.time = time, last.per_tick = is_credible ? per_tick : 0;
    }
    return time;
#else
    return now();
#endif
}

double begin_call(CallLog *self) {
    double began = log_time(self);
    if (self->is_profiled && began > cpu.read_at + CPU_INTERVAL)
        self->header->own_cpu += cpu_used(began);
    return began;
}

void note_wait(double since) {
    double until = now();
    waits.total += until - (since > waits.until ? since : waits.until);
    waits.until = until;
}

void add_call(CallLog *self, size_t kind, double began, double bytes, double waited) {
    if (self->is_closed || kind >= self->kinds)
        return;
    double ended = log_time(self), time = ended > began ? ended - began : 0;
    unsigned long thread = PyThread_get_thread_ident();
    if (self->is_profiled && self->is_call[kind]) {
        self->header->in_calls += thread == self->thread ? time : 0;
        if (ended > cpu.read_at + CPU_INTERVAL)
            cpu_used(ended);
    }
    if (waited < 0) {
        waited = waits.until > began ? waits.total - waits.recorded : 0;
        waits.recorded = waits.total;
    }
    waited = waited < time ? waited : time;
    Total *total = &self->totals[kind];
    total->count += 1, total->bytes += bytes, total->time += time, total->waited += waited;
    self->events[self->next] = (Event){began, ended, waited, bytes, kind, total->count, thread};
    self->next = self->next + 1 < self->capacity ? self->next + 1 : 0;
    self->header->recorded += 1;
}

static PyObject *add(CallLog *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count < 3 || count > 4)
        return PyErr_Format(PyExc_TypeError, "add takes 3 or 4 arguments");
    size_t kind = PyLong_AsSize_t(arguments[0]);
    double began = PyFloat_AsDouble(arguments[1]), bytes = PyLong_AsDouble(arguments[2]);
    double waited = count == 4 ? PyFloat_AsDouble(arguments[3]) : -1;
    if (PyErr_Occurred())
        return NULL;
    add_call(self, kind, began, bytes, waited);
    Py_RETURN_NONE;
}

static PyObject *begin(CallLog *self, PyObject *unused) {
    return PyFloat_FromDouble(begin_call(self));
}

static PyObject *note_wait_since(CallLog *self, PyObject *since) {
    double seconds = PyFloat_AsDouble(since);
    if (PyErr_Occurred())
        return NULL;
    note_wait(seconds);
    Py_RETURN_NONE;
}

static PyObject *waited(CallLog *self, PyObject *unused) { return PyFloat_FromDouble(waits.total); }

static PyObject *close_log(CallLog *self, PyObject *unused) {
    self->is_closed = true, self->is_profiled = false;
    Py_RETURN_NONE;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyArrayObject *header, *totals, *events, *is_call;
    CallLog *self;
    int is_profiled, is_trace;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!pp", &PyArray_Type, &header, &PyArray_Type, &totals,
                          &PyArray_Type, &events, &PyArray_Type, &is_call, &is_profiled, &is_trace) ||
        !(self = (CallLog *)type->tp_alloc(type, 0)))
        return NULL;
    self->arrays = Py_NewRef(arguments), self->header = DATA(header);
    self->is_profiled = is_profiled, self->is_trace = is_trace;
    self->totals = DATA(totals), self->kinds = PyArray_NBYTES(totals) / sizeof(Total);
    self->is_call = DATA(is_call), self->thread = PyThread_get_thread_ident();
    self->events = DATA(events), self->capacity = PyArray_NBYTES(events) / sizeof(Event);
    return (PyObject *)self;
}

static void destroy(CallLog *self) {
    Py_DECREF(self->arrays);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CallLogType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "rolemaker._core.CallLog",
    .tp_basicsize = sizeof(CallLog),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_methods =
        (PyMethodDef[]){
            {"begin", (PyCFunction)begin, METH_NOARGS},
            FAST(add),
            {"note_wait", (PyCFunction)note_wait_since, METH_O},
            {"waited", (PyCFunction)waited, METH_NOARGS},
            {"close", (PyCFunction)close_log, METH_NOARGS},
            {NULL},
        },
};
