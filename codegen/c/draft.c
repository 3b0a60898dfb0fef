/* DRAFT_PREFIX and LOCK_SUFFIX come from runtime.py. */
#define _GNU_SOURCE
#include "draft.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "xxh64.h"

/* Matches a character that mkostemps() puts in a name. A range would depend on the locale. */
#define RANDOM "[abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789]"

static void name_after_lock(struct draft *draft) {
    int length = (int)(strlen(draft->lock_path) - strlen(LOCK_SUFFIX));
    snprintf(draft->path, PATH_MAX, "%.*s", length, draft->lock_path);
}

static bool is_empty_file(const char *path) {
    struct statx status;
    if (statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_TYPE | STATX_SIZE, &status)) return false;
    return S_ISREG(status.stx_mode) && status.stx_size == 0;
}

static void remove_if_abandoned(const char *folder, const char *lock_name) {
    struct draft draft;
    if (snprintf(draft.lock_path, PATH_MAX, "%s/%s", folder, lock_name) >= PATH_MAX) return;
    if (!is_empty_file(draft.lock_path)) return;
    draft.lock = open(draft.lock_path, O_RDWR | O_CLOEXEC);
    if (draft.lock < 0) return;
    if (flock(draft.lock, LOCK_EX | LOCK_NB) == 0) {
        name_after_lock(&draft);
        /* The lock goes last, since it is how a draft is found. */
        if (unlink(draft.path) == 0 || errno == ENOENT) unlink(draft.lock_path);
    }
    close(draft.lock);
}

/* Removes the drafts that C programs on this host abandoned. */
static void remove_abandoned(const char *folder, const char *host) {
    char pattern[PATH_MAX];
    snprintf(pattern, PATH_MAX, DRAFT_PREFIX "%s-" RANDOM RANDOM RANDOM RANDOM RANDOM RANDOM LOCK_SUFFIX, host);
    DIR *listing = opendir(folder);
    if (!listing) return;
    for (struct dirent *entry = readdir(listing); entry; entry = readdir(listing))
        if (fnmatch(pattern, entry->d_name, 0) == 0) remove_if_abandoned(folder, entry->d_name);
    closedir(listing);
}

static bool take_new_lock(struct draft *draft, const char *folder, const char *host) {
    while (true) {
        int length = snprintf(draft->lock_path, PATH_MAX, "%s/" DRAFT_PREFIX "%s-XXXXXX" LOCK_SUFFIX, folder, host);
        if (length >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return false;
        }
        draft->lock = mkostemps(draft->lock_path, (int)strlen(LOCK_SUFFIX), O_CLOEXEC);
        if (draft->lock < 0) return false;
        /* Where the file system has no locks, nobody else can take this one either. */
        while (flock(draft->lock, LOCK_EX) < 0 && errno == EINTR) continue;
        /* Until it was locked, another writer could take it for abandoned. */
        if (access(draft->lock_path, F_OK) == 0 || errno != ENOENT) return true;
        close(draft->lock);
    }
}

bool begin_draft(struct draft *draft, const char *destination) {
    char copy[PATH_MAX], host_name[HOST_NAME_MAX + 1], host[XXH64_DIGITS + 1];
    snprintf(copy, PATH_MAX, "%s", destination);
    const char *folder = dirname(copy);
    gethostname(host_name, sizeof host_name);
    xxh64_digits(host_name, strlen(host_name), 0, host);
    remove_abandoned(folder, host);
    if (!take_new_lock(draft, folder, host)) return false;
    name_after_lock(draft);
    return true;
}

void end_draft(const struct draft *draft) {
    int cause = errno;
    unlink(draft->path);
    unlink(draft->lock_path);
    close(draft->lock);
    errno = cause;
}
