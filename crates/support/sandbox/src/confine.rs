//! Closing what namespaces and read-only mounts leave open: the named pipes and sockets of other
//! processes, and the session's keys.

use std::collections::BTreeMap;
use std::io;

use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    Scope, path_beneath_rules,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::link::Setup;

/// The sandbox has its own of each.
const PRIVATE: [&str; 3] = ["/dev", "/proc", "/run"];

fn required() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

/// An older one forbids every rename between folders.
pub fn has_landlock() -> bool {
    required().handle_access(AccessFs::Refer).is_ok()
}

pub fn guards_named_sockets() -> bool {
    required().handle_access(AccessFs::ResolveUnix).is_ok()
}

fn guards_abstract_sockets() -> bool {
    required().scope(Scope::AbstractUnixSocket).is_ok()
}

/// For this thread, and all that it starts.
pub fn confine(setup: &Setup) -> io::Result<()> {
    leave_keyring();
    limit_writing(setup).map_err(io::Error::other)?;
    // Abstract sockets belong to the network, and a desktop's and annal's own are among them.
    if setup.has_network && !guards_abstract_sockets() {
        refuse_unix_sockets().map_err(io::Error::other)?;
    }
    Ok(())
}

fn limit_writing(setup: &Setup) -> Result<(), RulesetError> {
    let all = AccessFs::from_write(ABI::V9);
    let but_sockets = all & !AccessFs::ResolveUnix;
    Ruleset::default()
        .handle_access(all)?
        .scope(Scope::AbstractUnixSocket)?
        .create()?
        .add_rules(path_beneath_rules(PRIVATE, but_sockets))?
        .add_rules(path_beneath_rules(&setup.writable, but_sockets))?
        .add_rules(path_beneath_rules(&setup.given, all))?
        .restrict_self()
        .map(drop)
}

/// A connected pair of streams is all that is left. A ring could make a socket without the call.
fn refuse_unix_sockets() -> Result<(), seccompiler::Error> {
    const TYPE_BITS: u64 = 0xf;
    let rule = |argument, how, value: i32| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            how,
            value as u64,
        )?])
    };
    let of_type = |kind| rule(1, SeccompCmpOp::MaskedEq(TYPE_BITS), kind);
    let refused = BTreeMap::from([
        (
            libc::SYS_socket,
            vec![rule(0, SeccompCmpOp::Eq, libc::AF_UNIX)?],
        ),
        (
            libc::SYS_socketpair,
            vec![of_type(libc::SOCK_DGRAM)?, of_type(libc::SOCK_RAW)?],
        ),
        (libc::SYS_io_uring_setup, Vec::new()),
    ]);
    // x86-64 has a second number for each call.
    let x32 = refused
        .iter()
        .map(|(call, rules)| (call | 0x4000_0000, rules.clone()));
    let refused = refused.clone().into_iter().chain(x32).collect();
    let denied = SeccompAction::Errno(libc::EACCES as u32);
    let filter = SeccompFilter::new(
        refused,
        SeccompAction::Allow,
        denied,
        std::env::consts::ARCH.try_into()?,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

/// It fails only where the kernel, or a container, has no keys to give.
#[expect(unsafe_code)]
fn leave_keyring() {
    // SAFETY: with no name, the call reads and writes no memory of this process.
    unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            libc::KEYCTL_JOIN_SESSION_KEYRING,
            std::ptr::null::<u8>(),
        );
    }
}

#[cfg(test)]
mod tests {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};

    #[test]
    fn without_scopes_no_other_socket_can_be_reached() {
        let name = format!("annal-test-{}", std::process::id());
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let _listener = UnixListener::bind_addr(&address).unwrap();
        UnixStream::connect_addr(&address).unwrap();
        let confined = std::thread::spawn(move || {
            super::refuse_unix_sockets().unwrap();
            let refusal = UnixStream::connect_addr(&address).unwrap_err();
            assert_eq!(refusal.kind(), std::io::ErrorKind::PermissionDenied);
            assert!(UnixDatagram::pair().is_err());
            UnixStream::pair().unwrap();
            std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        });
        confined.join().unwrap();
    }
}
