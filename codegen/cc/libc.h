/* Stands in for every system header: what gradkiln's C uses of the C library, as Linux has it on x86-64 and AArch64.
 * To use more, add it here. A test has gcc compare each macro, type and prototype with the system's own.
 */
#pragma once

/* <stdbool.h>, <stddef.h>, <stdint.h>, <sys/types.h> */
#define bool _Bool
#define true 1
#define false 0
#define NULL ((void *)0)
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;
typedef unsigned long uintptr_t;
typedef unsigned long size_t;
typedef long off_t;
typedef int pid_t;
typedef unsigned int mode_t;

/* <stdatomic.h>, whose functions are in intrinsics.py */
#define memory_order_relaxed 0
#define memory_order_acquire 2
#define memory_order_release 3
#define memory_order_acq_rel 4

#ifdef __x86_64__
/* <immintrin.h>, <cpuid.h> */
void _mm_pause(void);
long long _xgetbv(unsigned int number);
void __cpuidex(int registers[4], int leaf, int subleaf);
#else
/* <arm_acle.h> */
void __isb(unsigned int option);
/* <sys/auxv.h> */
#define AT_HWCAP 16
#define HWCAP_ASIMDDP (1 << 20)
unsigned long getauxval(unsigned long key);
#endif

/* <pthread.h>, <sched.h> */
typedef unsigned long pthread_t;
typedef struct pthread_attr pthread_attr_t;
typedef struct pthread_mutex pthread_mutex_t;
typedef struct pthread_mutexattr pthread_mutexattr_t;
typedef struct pthread_cond pthread_cond_t;
typedef struct pthread_condattr pthread_condattr_t;
typedef struct { unsigned long __bits[16]; } cpu_set_t;
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument);
int pthread_join(pthread_t thread, void **result);
int pthread_mutex_init(pthread_mutex_t *mutex, const pthread_mutexattr_t *attributes);
int pthread_mutex_lock(pthread_mutex_t *mutex);
int pthread_mutex_unlock(pthread_mutex_t *mutex);
int pthread_cond_init(pthread_cond_t *condition, const pthread_condattr_t *attributes);
int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);
int pthread_cond_broadcast(pthread_cond_t *condition);
int sched_yield(void);
int sched_getaffinity(pid_t process, size_t size, cpu_set_t *set);
int __sched_cpucount(size_t size, const cpu_set_t *set);
static inline int CPU_COUNT(const cpu_set_t *set) { return __sched_cpucount(sizeof *set, set); }

/* <time.h> */
#define CLOCK_MONOTONIC 1
struct timespec { long tv_sec; long tv_nsec; };
int clock_gettime(int clock, struct timespec *time);

/* <errno.h> */
#define errno (*__errno_location())
#define ENOENT 2
#define EINTR 4
#define EINVAL 22
#define ENAMETOOLONG 36
int *__errno_location(void);

/* <string.h> */
int memcmp(const void *left, const void *right, size_t size);
void *memcpy(void *to, const void *from, size_t size);
void *memmove(void *to, const void *from, size_t size);
int strcmp(const char *left, const char *right);
size_t strlen(const char *text);

/* <stdio.h> */
#define SEEK_END 2
typedef struct file FILE;
FILE *fopen(const char *path, const char *mode);
int fileno(FILE *file);
size_t fwrite(const void *data, size_t size, size_t count, FILE *file);
int fflush(FILE *file);
int fclose(FILE *file);
int rename(const char *from, const char *to);
int snprintf(char *text, size_t size, const char *format, ...);

/* <limits.h>, <stdlib.h>, <libgen.h>, <fnmatch.h> */
#define PATH_MAX 4096
#define HOST_NAME_MAX 64
char *realpath(const char *path, char *resolved);
int mkostemps(char *pattern, int suffix_length, int flags);
char *dirname(char *path);
int fnmatch(const char *pattern, const char *name, int flags);

/* <unistd.h>, <fcntl.h>, <sys/file.h> */
#define F_OK 0
#define O_RDONLY 0
#define O_RDWR 2
#define O_CLOEXEC 02000000
#define AT_FDCWD (-100)
#define AT_SYMLINK_NOFOLLOW 0x100
#define LOCK_EX 2
#define LOCK_NB 4
#define _SC_PAGESIZE 30
int open(const char *path, int flags, ...);
off_t lseek(int file, off_t offset, int whence);
int flock(int file, int operation);
int fsync(int file);
int close(int file);
int access(const char *path, int mode);
int unlink(const char *path);
int gethostname(char *name, size_t size);
long sysconf(int name);

/* <sys/mman.h> */
#define PROT_READ 1
#define PROT_WRITE 2
#define MAP_PRIVATE 2
#define MAP_FIXED 0x10
#define MAP_ANONYMOUS 0x20
#define MAP_POPULATE 0x8000
#define MAP_FAILED ((void *)-1)
#define MADV_HUGEPAGE 14
void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset);
int mprotect(void *address, size_t size, int protection);
int madvise(void *address, size_t size, int advice);
int munmap(void *address, size_t size);

/* <sys/stat.h>. Unlike struct stat, struct statx is the same on every architecture. */
#define S_IFMT 0170000
#define S_IFREG 0100000
#define STATX_TYPE 1u
#define STATX_MODE 2u
#define STATX_SIZE 0x200u
struct statx { uint32_t unused_1[7]; uint16_t stx_mode; uint64_t unused_2; uint64_t stx_size; uint64_t unused_3[26]; };
int statx(int folder, const char *path, int flags, unsigned int mask, struct statx *status);
int fchmod(int file, mode_t mode);
static inline int S_ISREG(mode_t mode) { return (mode & S_IFMT) == S_IFREG; }

/* <dirent.h> */
typedef struct directory DIR;
struct dirent { uint64_t d_ino; off_t d_off; uint16_t d_reclen; uint8_t d_type; char d_name[256]; };
DIR *opendir(const char *path);
struct dirent *readdir(DIR *listing);
int closedir(DIR *listing);
