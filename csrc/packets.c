/* Messenger.post and Messenger.poll for the usual message: one packet, on a stream that is open.
 * In any other case they call the Python methods, which define what both must do.
 *
 * They work on the Python objects' own slots, under the same locks. MPI is reached through mpi4py's
 * methods, each of which releases the GIL. Those run no Python code, and so no signal handler. */

#include "core.h"

enum { CONTROL = -1, PACKET_TAG = 0 };

static const double LONGEST_POLLING = 1e-3; /* as in packets.py */

/* Where the fields of packets.HEAD lie. All are little-endian. */
enum { GROUP = 0, TAG = 8, LENGTH = 16, SPLIT = 20, FRAGMENTS = 24, PIECES = 32, HEAD_BYTES = 37 };

enum { FAILED = -1, NO, YES, UNUSUAL }; /* an outcome; FAILED has an exception set */

/* The classes, in the order that bind_messenger takes them, and the slots that are used here. */
enum { Messenger, Streams, Outbound, Inbound, Message, CLASSES };

/* clang-format off */
#define FOR_EACH_SLOT(DO)                                                                          \
    DO(Messenger, lock) DO(Messenger, bells) DO(Messenger, activity) DO(Messenger, polls)          \
    DO(Messenger, _in_progress) DO(Messenger, _streams) DO(Messenger, _queues)                     \
    DO(Messenger, _unreachable) DO(Messenger, _is_closed) DO(Messenger, _faults)                   \
    DO(Streams, outbound) DO(Streams, inbound) DO(Streams, _most_at_once)                          \
    DO(Outbound, isend) DO(Outbound, requests) DO(Outbound, count)                                 \
    DO(Inbound, irecv) DO(Inbound, source) DO(Inbound, buffer) DO(Inbound, request)                \
    DO(Inbound, is_read) DO(Inbound, latest) DO(Inbound, count)                                    \
    DO(Message, source) DO(Message, header) DO(Message, eager) DO(Message, payload)                \
    DO(Message, is_delivered) DO(Message, result)

#define DECLARE_OFFSET(class, name) Py_ssize_t class##_##name;
static struct { FOR_EACH_SLOT(DECLARE_OFFSET) } offsets;
/* clang-format on */
static PyTypeObject *classes[CLASSES];
static PyObject *one, *packet_tag, *no_bytes;

#define SLOT(object, class, name) (*(PyObject **)((char *)(object) + offsets.class##_##name))

static void store(char *bytes, int size, uint64_t value) {
    for (int at = 0; at < size; at++)
        bytes[at] = (char)(value >> 8 * at);
}

static int64_t load(const char *bytes, int size) {
    uint64_t value = 0;
    for (int at = 0; at < size; at++)
        value |= (uint64_t)(unsigned char)bytes[at] << 8 * at;
    return (int64_t)value;
}

static bool parse_address(PyObject *address, int64_t *group, int64_t *tag) {
    if (!PyTuple_Check(address) || PyTuple_GET_SIZE(address) != 2)
        return false;
    *group = PyLong_AsLongLong(PyTuple_GET_ITEM(address, 0));
    *tag = PyErr_Occurred() ? -1 : PyLong_AsLongLong(PyTuple_GET_ITEM(address, 1));
    if (!PyErr_Occurred())
        return true;
    PyErr_Clear(); /* the Python method will raise it again */
    return false;
}

static bool increment(PyObject **slot) {
    PyObject *sum = PyNumber_Add(*slot, one);
    if (sum)
        Py_SETREF(*slot, sum);
    return sum != NULL;
}

/* Release a lock, and pass an outcome on with its exception. */
static int release(PyObject *lock, int outcome) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (truth(PyObject_CallMethodNoArgs(lock, STR(release))) == FAILED)
        outcome = FAILED;
    if (type)
        PyErr_Restore(type, value, traceback);
    return outcome;
}

static PyObject *start_request(PyObject *method, PyObject *data, PyObject *peer) {
    return PyObject_Vectorcall(method, (PyObject *[]){data, peer, packet_tag}, 3, NULL);
}

/* Whether a request completes within `polls` tests and LONGEST_POLLING seconds. */
static int completes(PyObject *request, Py_ssize_t polls) {
    int outcome = NO;
    Py_INCREF(request);
    for (double until = now() + LONGEST_POLLING; polls > 0; polls--) {
        outcome = truth(PyObject_CallMethodNoArgs(request, STR(Test)));
        if (outcome != NO || now() > until)
            break;
    }
    Py_DECREF(request);
    return outcome;
}

/* Sending */

static PyObject *make_packet(int64_t group, int64_t tag, PyObject *header, PyObject *eager) {
    Py_ssize_t split = PyBytes_GET_SIZE(header), length = split + PyBytes_GET_SIZE(eager);
    PyObject *packet = PyBytes_FromStringAndSize(NULL, HEAD_BYTES + length);
    if (!packet)
        return NULL;
    char *bytes = memset(PyBytes_AS_STRING(packet), 0, HEAD_BYTES);
    store(bytes + GROUP, 8, group);
    store(bytes + TAG, 8, tag);
    store(bytes + LENGTH, 4, length);
    store(bytes + SPLIT, 4, split);
    memcpy(bytes + HEAD_BYTES, PyBytes_AS_STRING(header), split);
    memcpy(bytes + HEAD_BYTES + split, PyBytes_AS_STRING(eager), length - split);
    return packet;
}

/* Sends, and says whether MPI took the packet within `polls`. If not, the stream keeps the
 * request. */
static int send_packet(PyObject *stream, PyObject *dest, PyObject *packet, int polls) {
    PyObject *request = start_request(SLOT(stream, Outbound, isend), packet, dest);
    if (!request)
        return FAILED;
    PyObject *earlier = SLOT(stream, Outbound, requests);
    int outcome = FAILED;
    if (increment(&SLOT(stream, Outbound, count)))
        outcome = PyList_GET_SIZE(earlier) ? NO : completes(request, polls);
    if (outcome != YES && PyList_Append(earlier, request) < 0)
        outcome = FAILED;
    Py_DECREF(request);
    return outcome;
}

static int post_under_lock(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count < 3 || count > 5 || (count == 5 && !PyRange_Check(arguments[4])))
        return UNUSUAL;
    PyObject *dest = arguments[0], *address = arguments[1], *header = arguments[2];
    PyObject *eager = count > 3 ? arguments[3] : no_bytes;
    int polls = count > 4 ? (int)PyObject_Length(arguments[4]) : 1;
    int64_t group, tag;
    PyObject *streams = SLOT(self, Messenger, _streams);
    PyObject *stream = PyDict_GetItem(SLOT(streams, Streams, outbound), dest);
    if (!stream || !parse_address(address, &group, &tag) || group == CONTROL)
        return UNUSUAL;
    if (!PyBytes_Check(header) || !PyBytes_Check(eager))
        return UNUSUAL;
    Py_ssize_t most = PyLong_AsSsize_t(SLOT(streams, Streams, _most_at_once));
    if (PyBytes_GET_SIZE(header) + PyBytes_GET_SIZE(eager) > most)
        return UNUSUAL;
    if (PySet_Contains(SLOT(self, Messenger, _unreachable), dest))
        return UNUSUAL;
    PyObject *packet = make_packet(group, tag, header, eager);
    if (!packet)
        return FAILED;
    Py_INCREF(stream);
    int outcome = send_packet(stream, dest, packet, polls);
    Py_DECREF(stream), Py_DECREF(packet);
    return outcome == FAILED || !increment(&SLOT(self, Messenger, activity)) ? FAILED : outcome;
}

/* Taking */

static bool post_receive(PyObject *stream) {
    PyObject *buffer = SLOT(stream, Inbound, buffer), *source = SLOT(stream, Inbound, source);
    PyObject *request = start_request(SLOT(stream, Inbound, irecv), buffer, source);
    if (!request)
        return false;
    Py_SETREF(SLOT(stream, Inbound, is_read), Py_NewRef(Py_False));
    Py_XSETREF(SLOT(stream, Inbound, request), request);
    return true;
}

/* A Message, made without its __init__, which is Python code. */
static PyObject *make_message(PyObject *source, const char *body, int64_t split, int64_t length) {
    PyObject *message = classes[Message]->tp_alloc(classes[Message], 0);
    if (!message)
        return NULL;
    SLOT(message, Message, source) = Py_NewRef(source);
    SLOT(message, Message, payload) = Py_NewRef(Py_None);
    SLOT(message, Message, is_delivered) = Py_NewRef(Py_False);
    SLOT(message, Message, result) = Py_NewRef(Py_None);
    PyObject **header = &SLOT(message, Message, header), **eager = &SLOT(message, Message, eager);
    if ((*header = PyBytes_FromStringAndSize(body, split)))
        *eager = PyByteArray_FromStringAndSize(body + split, length - split);
    if (!*eager)
        Py_CLEAR(message);
    return message;
}

/* Polls for a packet, and takes it if it is a whole message for this address. Any other is left
 * unread. */
static int take_packet(PyObject *stream, int64_t group, int64_t tag, PyObject *taken, int polls) {
    if (SLOT(stream, Inbound, latest) != Py_None)
        return UNUSUAL;
    if (SLOT(stream, Inbound, is_read) == Py_True && !post_receive(stream))
        return FAILED;
    int has_come = completes(SLOT(stream, Inbound, request), polls);
    if (has_come != YES)
        return has_come;
    PyObject *buffer = SLOT(stream, Inbound, buffer), *source = SLOT(stream, Inbound, source);
    const char *bytes = PyByteArray_AS_STRING(buffer);
    int64_t length = load(bytes + LENGTH, 4), split = load(bytes + SPLIT, 4);
    if (load(bytes + GROUP, 8) != group || load(bytes + TAG, 8) != tag)
        return UNUSUAL;
    if (load(bytes + FRAGMENTS, 4) || load(bytes + PIECES, 4))
        return UNUSUAL;
    if (split > length || HEAD_BYTES + length > PyByteArray_GET_SIZE(buffer))
        return UNUSUAL;
    PyObject *message = make_message(source, bytes + HEAD_BYTES, split, length);
    bool is_taken = message && PyList_Append(taken, message) == 0;
    Py_XDECREF(message);
    if (!is_taken)
        return FAILED;
    Py_SETREF(SLOT(stream, Inbound, is_read), Py_NewRef(Py_True));
    return increment(&SLOT(stream, Inbound, count)) ? YES : FAILED;
}

static int poll_under_lock(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 4 || !PyRange_Check(arguments[3]))
        return UNUSUAL;
    PyObject *address = arguments[0], *source = arguments[1], *taken = arguments[2];
    int polls = (int)PyObject_Length(arguments[3]);
    int64_t group, tag;
    PyObject *streams = SLOT(self, Messenger, _streams);
    PyObject *stream = PyDict_GetItem(SLOT(streams, Streams, inbound), source);
    if (!stream || !parse_address(address, &group, &tag) || group == CONTROL)
        return UNUSUAL;
    if (SLOT(self, Messenger, _is_closed) == Py_True)
        return UNUSUAL;
    if (PyDict_GetItem(SLOT(self, Messenger, _queues), address))
        return UNUSUAL;
    PyObject *flag = SLOT(self, Messenger, _in_progress);
    int is_entered = truth(PyObject_CallMethodOneArg(flag, STR(acquire), Py_False));
    if (is_entered != YES)
        return is_entered == NO ? UNUSUAL : FAILED;
    Py_INCREF(stream);
    int outcome = take_packet(stream, group, tag, taken, polls);
    Py_DECREF(stream);
    if (outcome != FAILED && !increment(&SLOT(self, Messenger, polls)))
        outcome = FAILED;
    if (outcome == YES && !increment(&SLOT(self, Messenger, activity)))
        outcome = FAILED;
    return release(flag, outcome);
}

/* The two methods. The first argument is the messenger. */

typedef int Step(PyObject *self, PyObject *const *arguments, Py_ssize_t count);

/* If the error is one of the wire's faults, passes it to `method` and returns that method's
 * answer. */
static int recover(PyObject *self, PyObject *method, PyObject *peer) {
    if (!PyErr_ExceptionMatches(SLOT(self, Messenger, _faults)))
        return FAILED;
    PyObject *kind, *error, *trace;
    PyErr_Fetch(&kind, &error, &trace);
    PyErr_NormalizeException(&kind, &error, &trace);
    int outcome = truth(PyObject_CallMethodObjArgs(self, method, peer, error, NULL));
    Py_XDECREF(kind), Py_XDECREF(error), Py_XDECREF(trace);
    return outcome;
}

/* Runs `step` under the messenger's lock. arguments[peer_at] is the peer's rank. */
static int under_lock(Step *step, PyObject *on_fault, int peer_at, PyObject *const *arguments,
                      Py_ssize_t count) {
    if (count <= peer_at || !Py_IS_TYPE(arguments[0], classes[Messenger]))
        return UNUSUAL;
    PyObject *self = arguments[0], *lock = SLOT(self, Messenger, lock);
    if (truth(PyObject_CallMethodNoArgs(lock, STR(acquire))) == FAILED)
        return FAILED;
    int outcome = step(self, arguments + 1, count - 1);
    if (outcome == FAILED)
        outcome = recover(self, on_fault, arguments[peer_at]);
    return release(lock, outcome);
}

static PyObject *post(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    int outcome = under_lock(post_under_lock, STR(_post_failed), 1, arguments, count);
    if (outcome == UNUSUAL)
        return PyObject_VectorcallMethod(STR(_post), arguments, count, NULL);
    if (outcome == FAILED)
        return NULL;
    PyObject *self = arguments[0], *dest = arguments[1];
    if (outcome == NO && truth(PyObject_CallMethodOneArg(self, STR(_note_backlog), dest)) < 0)
        return NULL;
    PyObject *bell = Py_XNewRef(PyDict_GetItem(SLOT(self, Messenger, bells), dest));
    if (bell && truth(PyObject_CallMethodNoArgs(bell, STR(ring))) == FAILED)
        outcome = FAILED;
    Py_XDECREF(bell);
    return outcome == FAILED ? NULL : PyBool_FromLong(outcome);
}

static PyObject *poll_for(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    int outcome = under_lock(poll_under_lock, STR(_poll_failed), 2, arguments, count);
    if (outcome == UNUSUAL)
        return PyObject_VectorcallMethod(STR(_poll), arguments, count, NULL);
    return outcome == FAILED ? NULL : PyBool_FromLong(outcome);
}

/* The module */

static PyObject *bind_messenger(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!O!", &PyType_Type, &classes[Messenger], &PyType_Type,
                          &classes[Streams], &PyType_Type, &classes[Outbound], &PyType_Type,
                          &classes[Inbound], &PyType_Type, &classes[Message]))
        return NULL;
    for (int at = 0; at < CLASSES; at++)
        Py_INCREF(classes[at]);
#define FIND(class, name)                                                                          \
    if ((offsets.class##_##name = slot_offset(classes[class], #name)) < 0)                         \
        return NULL;
    FOR_EACH_SLOT(FIND)
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"messenger_post", (PyCFunction)(void (*)(void))post, METH_FASTCALL, NULL},
    {"messenger_poll", (PyCFunction)(void (*)(void))poll_for, METH_FASTCALL, NULL},
    {"bind_messenger", bind_messenger, METH_VARARGS, NULL},
    {NULL},
};

int add_packets(PyObject *module) {
    if (!(one = PyLong_FromLong(1)) || !(packet_tag = PyLong_FromLong(PACKET_TAG)))
        return -1;
    if (!(no_bytes = PyBytes_FromString("")))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
