/* Stands in for the kernel's <linux/types.h>: all that bcc's own headers need. */
#pragma once

typedef unsigned char u8, __u8, uint8_t;
typedef unsigned short u16, __u16, __be16, __le16, __sum16, uint16_t;
typedef unsigned int u32, __u32, __be32, __le32, __wsum, uint32_t, uid_t, gid_t, dev_t;
typedef unsigned long long u64, __u64, __be64, __le64, uint64_t;
typedef signed char s8, __s8, int8_t;
typedef short s16, __s16, int16_t;
typedef int s32, __s32, int32_t, pid_t;
typedef long long s64, __s64, int64_t, loff_t;
typedef unsigned long size_t, uintptr_t;
typedef long ssize_t;
typedef _Bool bool;
enum { false, true };

#define NULL ((void *)0)
#define __user
#define __aligned_u64 __u64 __attribute__((aligned(8)))
#ifndef __always_inline
#define __always_inline inline __attribute__((always_inline))
#endif
#ifndef offsetof
#define offsetof(type, member) __builtin_offsetof(type, member)
#endif
#define TASK_COMM_LEN 16

#ifdef __aarch64__
struct pt_regs { u64 regs[31], sp, pc, pstate; };
#else
struct pt_regs {
    unsigned long r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax, ip, cs, flags, sp, ss;
};
#endif
