use ringfence_net::UnixDatagram;
use ringfence_testkit::*;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

#[test]
fn a_sender_whose_path_has_no_room_for_a_nul_is_heard_as_unnamed() {
    with_real_pools(async |pool| {
        let (dir, name) = (scratch(), abstract_name());
        let mut addr =
            libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [b'x' as _; 108] };
        let start = dir.join("");
        addr.sun_path
            .iter_mut()
            .zip(start.as_os_str().as_bytes())
            .for_each(|(to, &by)| *to = by as _);
        let sender = std::os::unix::net::UnixDatagram::unbound()?;
        let len = size_of_val(&addr) as libc::socklen_t;
        // SAFETY: the pointer and the length are those of `addr`.
        assert_eq!(unsafe { libc::bind(sender.as_raw_fd(), (&raw const addr).cast(), len) }, 0);

        let receiver = UnixDatagram::bind_addr(&name)?;
        sender.send_to_addr(b"heard", &name)?;
        let (datagram, from) = receiver.recv_from(pool, 8).await?;
        assert!(*datagram.buf == *b"heard" && from.is_unnamed());
        receiver.send_to_addr("reply", &from).await.unwrap_err();
        Ok(())
    });
}
