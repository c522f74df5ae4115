/* Surviving a segmentation fault in MPICH 5.0 over UCX.
 *
 * A send to a process that has just died fails at once, and makes no request. MPICH then clears two
 * fields of that null request, and crashes before it can return the error. No sender can know of
 * the death in time, so this handler steps over those stores. Any other fault takes its usual
 * course. */

#include "core.h"

#if defined(__x86_64__) && defined(__linux__)

#include <dlfcn.h>
#include <signal.h>
#include <ucontext.h>

static struct sigaction previous;

/* The length of the instruction if it is "mov $0, offset(%register)" with this offset; else 0. */
static int zero_store_length(const unsigned char *code, uint32_t offset) {
    int at = (code[0] & 0xF0) == 0x40; /* past a REX prefix */
    if (code[at] != 0xC7 || (code[at + 1] & 0xF8) != 0x80)
        return 0;
    at += (code[at + 1] & 7) == 4 ? 3 : 2; /* r12 takes one more byte */
    return memcmp(code + at, (uint32_t[]){offset, 0}, 8) ? 0 : at + 8;
}

static void on_fault(int number, siginfo_t *info, void *state) {
    greg_t *counter = &((ucontext_t *)state)->uc_mcontext.gregs[REG_RIP];
    uintptr_t address = (uintptr_t)info->si_addr;
    bool is_sent = info->si_code <= 0;
    Dl_info place;
    int length = 0;
    if (!is_sent && address < 4096 && dladdr((void *)*counter, &place) &&
        strstr(place.dli_fname, "libmpi"))
        length = zero_store_length((unsigned char *)*counter, address);
    *counter += length;
    if (!length) {
        sigaction(number, &previous, NULL); /* a true fault recurs on returning */
        if (is_sent)
            raise(number);
    }
}

PyObject *guard_failed_sends(PyObject *module, PyObject *nothing) {
    static bool is_installed;
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (!is_installed && sigaction(SIGSEGV, &action, &previous))
        return PyErr_SetFromErrno(PyExc_OSError);
    is_installed = true;
    Py_RETURN_NONE;
}

#else

PyObject *guard_failed_sends(PyObject *module, PyObject *nothing) { Py_RETURN_NONE; }

#endif
