//! Why a ring could not be set up, and what to do about it.

use std::{fs, io};

/// Adds cause and remedy to an error from setting up a ring.
pub(super) fn explain(error: io::Error) -> io::Error {
    let sysctl = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
    let advice = advice(error.raw_os_error(), sysctl.trim());
    io::Error::new(error.kind(), format!("io_uring is unavailable: {error}; {advice}"))
}

fn advice(number: Option<i32>, sysctl: &str) -> &'static str {
    match (number.unwrap_or_default(), sysctl) {
        (libc::EPERM, "2") => "the sysctl kernel.io_uring_disabled is 2: set it to 0",
        (libc::EPERM, "1") => {
            "the sysctl kernel.io_uring_disabled is 1: set it to 0, or join the group in \
             kernel.io_uring_group"
        }
        (libc::EPERM, _) => {
            "a seccomp filter blocks it, as Docker's default does: allow io_uring_setup, \
             io_uring_enter and io_uring_register"
        }
        (libc::EACCES, _) => "a security module such as SELinux denies it: allow it in the policy",
        (libc::ENOSYS, _) => {
            "the kernel lacks it, or a sandbox such as gVisor or a seccomp filter hides it: run on \
             Linux 6.1 or later with io_uring allowed"
        }
        (libc::EINVAL, _) => {
            "the kernel is older than 6.1, or a sandbox such as gVisor stands in for it: run on \
             Linux 6.1 or later"
        }
        (libc::ENOMEM, _) => {
            "rings count as locked memory: raise the memlock limit (`ulimit -l`), or run fewer cores"
        }
        (libc::EMFILE | libc::ENFILE, _) => "no descriptor is free: raise `ulimit -n`",
        _ => "the kernel's log may say why",
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_sysctl_is_blamed_only_when_it_is_set() {
        let advice = |sysctl| super::advice(Some(libc::EPERM), sysctl);
        assert!(advice("2").contains("io_uring_disabled is 2"));
        assert!(advice("1").contains("io_uring_group"));
        assert!(advice("0").contains("seccomp") && advice("").contains("seccomp"));
    }
}
