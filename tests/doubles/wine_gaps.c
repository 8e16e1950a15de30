/* What Wine 8 lacks of Windows 10, and our dependencies need. wine.py builds it into DLLs. */
#include <winsock2.h>
#include <windows.h>
#include <winternl.h>

/* Wheels that are built with Rust import this from bcryptprimitives.dll. */
BOOLEAN NTAPI SystemFunction036(void *buffer, ULONG size);
BOOL WINAPI ProcessPrng(BYTE *buffer, SIZE_T size) { return size <= MAXDWORD && SystemFunction036(buffer, size); }

/* The Nt functions stand between zig.exe and ntdll.dll. */
enum { NOT_IMPLEMENTED = (int)0xC0000002, LOCK_CONFLICT = (int)0xC0000054, LOCK_NOT_GRANTED = (int)0xC0000055 };
typedef NTSTATUS (NTAPI *call)();
static call real(const char *name) { return (call)GetProcAddress(GetModuleHandleA("ntdll"), name); }

/* Wine refuses a status block here, and has another status for a lock that is taken. */
NTSTATUS NTAPI gap_NtLockFile(HANDLE file, HANDLE event, void *apc, void *context, IO_STATUS_BLOCK *status,
                              LARGE_INTEGER *offset, LARGE_INTEGER *size, ULONG key, BOOLEAN at_once, BOOLEAN alone) {
    NTSTATUS result = real("NtLockFile")(file, event, NULL, NULL, NULL, offset, size, NULL, at_once, alone);
    return status->Status = result == LOCK_CONFLICT ? LOCK_NOT_GRANTED : result;
}

NTSTATUS NTAPI gap_NtUnlockFile(HANDLE file, IO_STATUS_BLOCK *status, LARGE_INTEGER *offset, LARGE_INTEGER *size) {
    return status->Status = real("NtUnlockFile")(file, NULL, offset, size, NULL);
}

/* Zig falls back on older ways to rename and delete, if it is refused as older Windows would refuse it. */
static NTSTATUS as_windows_would(NTSTATUS status) {
    return status == NOT_IMPLEMENTED ? (NTSTATUS)STATUS_INVALID_PARAMETER : status;
}

NTSTATUS NTAPI gap_NtSetInformationFile(HANDLE file, IO_STATUS_BLOCK *status, void *facts, ULONG size, int kind) {
    return as_windows_would(real("NtSetInformationFile")(file, status, facts, size, kind));
}

/* Wine overlooks the folder that a name is relative to. */
NTSTATUS NTAPI gap_NtQueryAttributesFile(OBJECT_ATTRIBUTES *name, FILE_BASIC_INFORMATION *facts) {
    HANDLE file;
    IO_STATUS_BLOCK status;
    NTSTATUS result = real("NtOpenFile")(&file, FILE_READ_ATTRIBUTES, name, &status, FILE_SHARE_VALID_FLAGS, 0);
    if (result) return result;
    result = real("NtQueryInformationFile")(file, &status, facts, sizeof *facts, FileBasicInformation);
    CloseHandle(file);
    return result;
}

/* Windows takes the whole of a non-blocking send or none of it. Wine may take a part, at which gRPC aborts. Once it is
 * refused, gRPC makes an overlapped send instead. */
int WINAPI gap_WSASend(SOCKET socket, WSABUF *buffers, DWORD count, DWORD *sent, DWORD flags, WSAOVERLAPPED *overlapped,
                       LPWSAOVERLAPPED_COMPLETION_ROUTINE done) {
    if (overlapped) return WSASend(socket, buffers, count, sent, flags, overlapped, done);
    WSASetLastError(WSAEWOULDBLOCK);
    return SOCKET_ERROR;
}
