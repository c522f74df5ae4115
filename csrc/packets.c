/* Sending and taking a message that is one packet: compiled versions of the two functions of
 * rolemaker/transport/packets.py, which also defines the streams and the packet's head.
 *
 * The caller holds the messenger's lock. MPI is reached through mpi4py's methods, each of which
 * releases the GIL. No Python code runs in between, and so no signal handler does. */

#include "core.h"

enum { CONTROL = -1, PACKET_TAG = 0 };

/* Where the fields of the head lie. All are little-endian. */
enum { GROUP = 0, TAG = 8, LENGTH = 16, SPLIT = 20, FRAGMENTS = 24, PIECES = 32, HEAD_BYTES = 37 };

#define FOR_EACH_NAME(DO)                                                                          \
    DO(Test) DO(buffer) DO(count) DO(dest) DO(eager) DO(header) DO(irecv) DO(is_delivered)         \
    DO(is_read) DO(isend) DO(latest) DO(payload) DO(request) DO(requests) DO(result) DO(source)

#define DECLARE(name) PyObject *name;
static struct { FOR_EACH_NAME(DECLARE) } names;

static PyTypeObject *message_type;

#define GET(object, name) PyObject_GetAttr(object, names.name)
#define SET(object, name, value) (PyObject_SetAttr(object, names.name, value) == 0)

static void store(char *bytes, int size, uint64_t value) {
    for (int at = 0; at < size; at++) bytes[at] = (char)(value >> 8 * at);
}

static int64_t load(const char *bytes, int size) {
    uint64_t value = 0;
    for (int at = 0; at < size; at++) value |= (uint64_t)(unsigned char)bytes[at] << 8 * at;
    return (int64_t)value;
}

/* These helpers return false, NULL or -1 with an exception set, as Python's own functions do. */

static bool parse_address(PyObject *address, int64_t *group, int64_t *tag) {
    if (!PyTuple_Check(address) || PyTuple_GET_SIZE(address) != 2) {
        PyErr_SetString(PyExc_TypeError, "an address is a group's id and a tag");
        return false;
    }
    *group = PyLong_AsLongLong(PyTuple_GET_ITEM(address, 0));
    if (*group == -1 && PyErr_Occurred()) return false;
    *tag = PyLong_AsLongLong(PyTuple_GET_ITEM(address, 1));
    return !(*tag == -1 && PyErr_Occurred());
}

/* The truth of a result, which it releases. */
static int truth(PyObject *result) {
    if (!result) return -1;
    int is_true = PyObject_IsTrue(result);
    Py_DECREF(result);
    return is_true;
}

static bool count_message(PyObject *stream) {
    PyObject *old = GET(stream, count), *one = PyLong_FromLong(1);
    PyObject *new = old ? PyNumber_Add(old, one) : NULL;
    bool is_ok = new && SET(stream, count, new);
    Py_XDECREF(old), Py_XDECREF(one), Py_XDECREF(new);
    return is_ok;
}

/* The request of stream.<method>(data, stream.<peer>, PACKET_TAG). */
static PyObject *start_request(PyObject *stream, PyObject *method, PyObject *data, PyObject *peer) {
    PyObject *start = PyObject_GetAttr(stream, method);
    PyObject *rank = start ? PyObject_GetAttr(stream, peer) : NULL;
    PyObject *tag = PyLong_FromLong(PACKET_TAG), *arguments[] = {data, rank, tag};
    PyObject *request = rank ? PyObject_Vectorcall(start, arguments, 3, NULL) : NULL;
    Py_XDECREF(start), Py_XDECREF(rank), Py_XDECREF(tag);
    return request;
}

/* Whether a request completes within so many tests. */
static int completes(PyObject *request, Py_ssize_t polls) {
    int is_complete = 0;
    while (!is_complete && polls-- > 0)
        is_complete = truth(PyObject_CallMethodNoArgs(request, names.Test));
    return is_complete;
}

static PyObject *to_bool(int outcome) { return outcome < 0 ? NULL : PyBool_FromLong(outcome); }

/* Sending */

static PyObject *make_packet(int64_t group, int64_t tag, PyObject *header, PyObject *eager) {
    Py_buffer body;
    if (PyObject_GetBuffer(eager, &body, PyBUF_SIMPLE) < 0) return NULL;
    Py_ssize_t split = PyBytes_GET_SIZE(header);
    PyObject *packet = PyBytes_FromStringAndSize(NULL, HEAD_BYTES + split + body.len);
    if (packet) {
        char *bytes = memset(PyBytes_AS_STRING(packet), 0, HEAD_BYTES);
        store(bytes + GROUP, 8, group);
        store(bytes + TAG, 8, tag);
        store(bytes + LENGTH, 4, split + body.len);
        store(bytes + SPLIT, 4, split);
        memcpy(bytes + HEAD_BYTES, PyBytes_AS_STRING(header), split);
        if (body.len) memcpy(bytes + HEAD_BYTES + split, body.buf, body.len);
    }
    PyBuffer_Release(&body);
    return packet;
}

/* Whether a new request is the stream's only one, and complete. If not, the stream keeps it. */
static int test_or_keep(PyObject *stream, PyObject *request) {
    PyObject *requests = GET(stream, requests);
    if (!requests) return -1;
    Py_ssize_t earlier = PyList_Size(requests);
    int is_out = earlier < 0 ? -1 : earlier ? 0 : completes(request, 1);
    if (is_out == 0 && PyList_Append(requests, request) < 0) is_out = -1;
    Py_DECREF(requests);
    return is_out;
}

static PyObject *send_packet(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 4 || !PyBytes_Check(arguments[2]))
        return PyErr_Format(PyExc_TypeError, "expected a stream, an address, and bytes twice");
    PyObject *stream = arguments[0];
    int64_t group, tag;
    if (!parse_address(arguments[1], &group, &tag)) return NULL;
    PyObject *packet = make_packet(group, tag, arguments[2], arguments[3]);
    PyObject *request = packet ? start_request(stream, names.isend, packet, names.dest) : NULL;
    int is_out = -1;
    if (request && (group == CONTROL || count_message(stream)))
        is_out = test_or_keep(stream, request);
    Py_XDECREF(packet), Py_XDECREF(request);
    return to_bool(is_out);
}

/* Taking */

/* Whether a packet comes within so many polls. It first posts a receive, if none is posted. */
static int packet_comes(PyObject *stream, PyObject *buffer, Py_ssize_t polls) {
    int is_read = truth(GET(stream, is_read)), has_come = -1;
    if (is_read < 0) return -1;
    PyObject *request =
        is_read ? start_request(stream, names.irecv, buffer, names.source) : GET(stream, request);
    if (request && (!is_read || (SET(stream, request, request) && SET(stream, is_read, Py_False))))
        has_come = completes(request, polls);
    Py_XDECREF(request);
    return has_come;
}

/* A Message, made without its __init__, which is Python code. */
static PyObject *make_message(PyObject *stream, const char *body, int64_t split, int64_t length) {
    PyObject *source = GET(stream, source);
    PyObject *header = source ? PyBytes_FromStringAndSize(body, split) : NULL;
    PyObject *eager = header ? PyByteArray_FromStringAndSize(body + split, length - split) : NULL;
    PyObject *message = eager ? message_type->tp_alloc(message_type, 0) : NULL;
    if (message && !(SET(message, source, source) && SET(message, header, header) &&
                     SET(message, eager, eager) && SET(message, payload, Py_None) &&
                     SET(message, is_delivered, Py_False) && SET(message, result, Py_None)))
        Py_CLEAR(message);
    Py_XDECREF(source), Py_XDECREF(header), Py_XDECREF(eager);
    return message;
}

/* Whether the packet in the buffer is a whole message for this address, and is now taken. */
static int take_if_expected(
    PyObject *stream, PyObject *buffer, int64_t group, int64_t tag, PyObject *taken
) {
    if (!PyByteArray_Check(buffer) || PyByteArray_GET_SIZE(buffer) < HEAD_BYTES) return 0;
    const char *bytes = PyByteArray_AS_STRING(buffer);
    int64_t length = load(bytes + LENGTH, 4), split = load(bytes + SPLIT, 4);
    if (load(bytes + GROUP, 8) != group || load(bytes + TAG, 8) != tag) return 0;
    if (load(bytes + FRAGMENTS, 4) || load(bytes + PIECES, 4)) return 0;
    if (split > length || HEAD_BYTES + length > PyByteArray_GET_SIZE(buffer)) return 0;
    int is_half_delivered = truth(GET(stream, latest));
    if (is_half_delivered) return is_half_delivered < 0 ? -1 : 0;
    PyObject *message = make_message(stream, bytes + HEAD_BYTES, split, length);
    bool is_ok = message && PyList_Append(taken, message) == 0 && SET(stream, is_read, Py_True) &&
                 count_message(stream);
    Py_XDECREF(message);
    return is_ok ? 1 : -1;
}

static PyObject *take_packet(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 4 || !message_type)
        return PyErr_Format(PyExc_TypeError, "expected a stream, an address, a list and a range");
    PyObject *stream = arguments[0];
    int64_t group, tag;
    if (!parse_address(arguments[1], &group, &tag)) return NULL;
    Py_ssize_t polls = PyObject_Length(arguments[3]);
    PyObject *buffer = polls < 0 ? NULL : GET(stream, buffer);
    int outcome = buffer ? packet_comes(stream, buffer, polls) : -1;
    if (outcome > 0) outcome = take_if_expected(stream, buffer, group, tag, arguments[2]);
    Py_XDECREF(buffer);
    return to_bool(outcome);
}

/* The module */

static PyObject *set_message_type(PyObject *module, PyObject *type) {
    if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected the class Message");
    Py_XSETREF(message_type, (PyTypeObject *)Py_NewRef(type));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"send_packet", (PyCFunction)(void (*)(void))send_packet, METH_FASTCALL, NULL},
    {"take_packet", (PyCFunction)(void (*)(void))take_packet, METH_FASTCALL, NULL},
    {"set_message_type", set_message_type, METH_O, NULL},
    {NULL},
};

int add_packets(PyObject *module) {
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return -1;
    FOR_EACH_NAME(INTERN)
    return PyModule_AddFunctions(module, functions);
}
