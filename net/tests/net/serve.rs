use ringfence::task::yield_now;
use ringfence::time::{sleep, timeout};
use ringfence::{Builder, Cancelled, Cores, Reason, ReportKind, ThreadPool};
use ringfence::{core_count, core_index, scope, shield};
use ringfence_net::{Connection, Server, SharedPort, StopHandle, Stopped};
use ringfence_net::{TcpListener, TcpStream, accept_loop};
use ringfence_testkit::{ANY_PORT, LONG, SHORT, on_every_backend, poll_once, with_real_backends};
use std::cell::Cell;
use std::io::{self, Read, Write};
use std::net::{self, SocketAddr};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

fn two_cores(builder: Builder) -> Server {
    let cores = Cores::new().count(2).pin(false).runtime(builder);
    Server::new(SharedPort::bind(ANY_PORT).unwrap()).cores(cores).grace(LONG * 10)
}

/// Runs `clients` beside the server, and then stops it. If they panic, it is stopped at once.
fn with_clients(
    server: Server,
    serve: impl FnOnce(Server) -> io::Result<Stopped>,
    clients: impl FnOnce(SocketAddr, &StopHandle) + Send,
) -> Stopped {
    let (addr, stop) = (server.local_addr(), server.stop_handle());
    thread::scope(|threads| {
        threads.spawn(|| match thread::scope(|it| it.spawn(|| clients(addr, &stop)).join()) {
            Ok(()) => stop.stop(),
            Err(panic) => {
                stop.stop_now();
                std::panic::resume_unwind(panic)
            }
        });
        serve(server).unwrap()
    })
}

async fn echo(stream: TcpStream, connection: Connection<'_>) -> io::Result<()> {
    while let Some(buf) = stream.recv(connection.pool()).await? {
        match &*buf {
            b"!" => panic!("a handler's panic"),
            b"?" => return Err(io::Error::other("a handler's error")),
            _ => stream.send_all(buf).await?,
        }
    }
    Ok(())
}

fn connect(addr: SocketAddr) -> net::TcpStream {
    let client = net::TcpStream::connect(addr).unwrap();
    client.set_read_timeout(Some(LONG)).unwrap();
    client
}

/// Sends a byte, and returns the answer unless the connection is closed.
fn ask(mut client: &net::TcpStream, byte: u8) -> Option<u8> {
    client.write_all(&[byte]).unwrap();
    let mut answer = [0];
    (client.read(&mut answer).unwrap() == 1).then_some(answer[0])
}

fn served(addr: SocketAddr) -> net::TcpStream {
    let client = connect(addr);
    assert_eq!(ask(&client, b'a'), Some(b'a'));
    client
}

#[test]
fn the_plain_loop_keeps_its_limit_and_survives_its_handlers() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let addr = listener.local_addr().unwrap();
        let serving = scope("test").fail_fast(async |s| {
            s.spawn_background("server", accept_loop(&listener, 1, echo));
            for fatal in [b"!", b"?"] {
                let first = TcpStream::connect(addr).await?;
                first.send_all(b"a").await?;
                first.read_exact(s.pool(), 1).await?;
                let second = TcpStream::connect(addr).await?;
                second.send_all(b"b").await?;
                assert!(timeout(SHORT, second.recv(s.pool())).await.is_err(), "past the limit");
                first.send_all(fatal).await?;
                assert_eq!(*second.read_exact(s.pool(), 1).await?, *b"b");
            }
            Ok(())
        });
        serving.await.unwrap();
    });
}

#[test]
fn an_error_or_a_panic_costs_only_its_connection() {
    with_real_backends(|builder| {
        let server = two_cores(builder).max_connections(2);
        let stopped = with_clients(
            server,
            |server| server.serve(echo),
            |addr, _| {
                let bystander = served(addr);
                for fatal in *b"!?!?" {
                    assert_eq!(ask(&connect(addr), fatal), None);
                    assert_eq!(ask(&bystander, b'b'), Some(b'b'));
                }
            },
        );
        assert!(stopped.is_clean(), "{stopped}");
    });
}

#[test]
fn the_limit_holds_across_cores_and_starves_none() {
    for limit in [1, 3] {
        with_real_backends(|builder| {
            let (open, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
            let handler = async |stream: TcpStream, _: Connection<'_>| {
                most.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
                while most.load(SeqCst) < limit {
                    sleep(SHORT).await?;
                }
                sleep(SHORT).await?;
                open.fetch_sub(1, SeqCst);
                stream.send_all(b"done").await
            };
            let server = two_cores(builder).max_connections(limit);
            with_clients(
                server,
                |server| server.serve(handler),
                |addr, _| {
                    for client in Vec::from_iter((0..30).map(|_| connect(addr))) {
                        assert_eq!(io::read_to_string(client).unwrap(), "done");
                    }
                },
            );
            assert_eq!(most.into_inner(), limit);
        });
    }
}

/// Runs `clients` once all cores serve. A handler answers each byte with the index of its core.
fn with_core_tellers(server: Server, cores: Cores, clients: impl FnOnce(SocketAddr) + Send) {
    let (serving, all_serve) = mpsc::channel();
    let handler = async |stream: TcpStream, connection: Connection<'_>| {
        while let Some(buf) = stream.recv(connection.pool()).await? {
            if *buf == *b"z" {
                thread::sleep(Duration::from_millis(30));
            }
            stream.send_all(vec![core_index().unwrap() as u8]).await?;
        }
        Ok(())
    };
    let serve = |server: Server| {
        server.serve_with(async |acceptor, service| {
            service.spawn("serving", async { Ok(serving.send(core_count().unwrap())) });
            acceptor.serve(&handler).await
        })
    };
    let stopped = with_clients(server.cores(cores), serve, move |addr, _| {
        (1..all_serve.recv().unwrap()).for_each(|_| _ = all_serve.recv().unwrap());
        clients(addr);
    });
    assert!(stopped.is_clean(), "{stopped}");
}

fn connect_to_some_core(addr: SocketAddr) -> (usize, net::TcpStream) {
    let client = connect(addr);
    (ask(&client, b'a').unwrap().into(), client)
}

#[test]
fn new_connections_spread_evenly_and_an_emptied_core_fills_first() {
    with_real_backends(|builder| {
        let one_listener = Server::from_listener(TcpListener::bind(ANY_PORT).unwrap()).unwrap();
        for server in [two_cores(builder.clone()), one_listener] {
            with_core_tellers(server, Cores::new().count(3).runtime(builder.clone()), |addr| {
                let mut by_core = [const { Vec::new() }; 3];
                for _ in 0..36 {
                    let (core, client) = connect_to_some_core(addr);
                    by_core[core].push(client);
                    let counts = by_core.each_ref().map(Vec::len);
                    assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1);
                }
                for client in by_core[1].drain(..) {
                    client.shutdown(net::Shutdown::Write).unwrap();
                    assert_eq!(io::read_to_string(client).unwrap(), "");
                }
                let newcomers = Vec::from_iter((0..10).map(|_| connect_to_some_core(addr)));
                assert!(newcomers.iter().all(|&(core, _)| core == 1));
            });
        }
    });
}

#[test]
fn a_saturated_core_gets_no_new_connections_though_it_has_the_fewest() {
    with_real_backends(|builder| {
        let cores = Cores::new().count(2).runtime(builder.clone());
        with_core_tellers(two_cores(builder), cores, |addr| {
            let clients = (0..8).map(|_| connect_to_some_core(addr));
            let (heavy, _others): (Vec<_>, Vec<_>) = clients.partition(|&(core, _)| core == 0);
            let is_done = &AtomicBool::new(false);
            let is_avoided = thread::scope(|threads| {
                for (_, client) in &heavy {
                    threads.spawn(|| while !is_done.load(SeqCst) && ask(client, b'z').is_some() {});
                }
                let all_avoid_it = |_| {
                    let newcomers = Vec::from_iter((0..8).map(|_| connect_to_some_core(addr)));
                    newcomers.iter().all(|&(core, _)| core == 1)
                };
                let is_avoided = (0..30).any(all_avoid_it);
                is_done.store(true, SeqCst);
                is_avoided
            });
            assert!(is_avoided);
        });
    });
}

#[test]
fn stopping_closes_the_listener_tells_the_handlers_and_lets_them_finish() {
    with_real_backends(|builder| {
        let handler = async |stream: TcpStream, connection: Connection<'_>| {
            assert_eq!(connection.peer_addr(), stream.peer_addr()?);
            stream.send_all(stream.read_exact(connection.pool(), 1).await?).await?;
            connection.stopping().await?;
            assert!(connection.is_stopping());
            stream.send_all(b"s").await?;
            echo(stream, connection).await
        };
        let server = two_cores(builder.clone()).cores(Cores::new().count(1).runtime(builder));
        let stopped = with_clients(
            server,
            |server| server.serve(handler),
            |addr, stop| {
                let mut client = served(addr);
                stop.stop();
                client.read_exact(&mut [0]).unwrap();
                let refused = net::TcpStream::connect(addr).unwrap_err();
                assert_eq!(refused.kind(), io::ErrorKind::ConnectionRefused);
                assert_eq!(ask(&client, b'b'), Some(b'b'));
            },
        );
        assert!(stopped.is_clean() && stopped.joined_in.is_zero(), "{stopped}");
    });
}

#[test]
fn unless_stopping_gives_way_to_a_stop_and_passes_a_cancellation_on() {
    with_real_backends(|builder| {
        let handler = async |stream: TcpStream, connection: Connection<'_>| {
            let next = || connection.unless_stopping(stream.recv(connection.pool()));
            let mut seen = None;
            let _ = ringfence::time::within(SHORT, async {
                seen = connection.unless_stopping(sleep(LONG)).await;
            })
            .await;
            assert_eq!(seen.unwrap().unwrap_err().reason(), Reason::Deadline);
            while let Some(received) = next().await {
                stream.send_all(received?.unwrap()).await?;
            }
            assert_eq!(connection.unless_stopping(async {}).await, None);
            stream.send_all(b"s").await
        };
        let stopped = with_clients(
            two_cores(builder),
            |server| server.serve(handler),
            |addr, stop| {
                let client = served(addr);
                stop.stop();
                assert_eq!(io::read_to_string(client).unwrap(), "s");
            },
        );
        assert!(stopped.is_clean(), "{stopped}");
    });
}

#[test]
fn connections_that_were_waiting_at_the_stop_are_served() {
    with_real_backends(|builder| {
        let server = two_cores(builder).max_connections(1);
        with_clients(
            server,
            |server| server.serve(echo),
            |addr, stop| {
                let first = served(addr);
                let waiting = Vec::from_iter((0..20).map(|_| connect(addr)));
                for mut client in &waiting {
                    client.write_all(b"late").unwrap();
                    client.shutdown(net::Shutdown::Write).unwrap();
                }
                stop.stop();
                drop(first);
                for client in waiting {
                    assert_eq!(io::read_to_string(client).unwrap(), "late");
                }
            },
        );
    });
}

#[test]
fn a_request_that_has_arrived_is_served_before_its_handler_hears_of_the_stop() {
    with_real_backends(|builder| {
        let handler = async |stream: TcpStream, connection: Connection<'_>| {
            while let Some(request) =
                connection.unless_stopping(stream.recv(connection.pool())).await
            {
                stream.send_all(request?.unwrap()).await?;
            }
            Ok(())
        };
        let stopped = with_clients(
            two_cores(builder).max_connections(1),
            |server| server.serve(handler),
            |addr, stop| {
                let idle = served(addr);
                let waiting = Vec::from_iter((0..3).map(|_| connect(addr)));
                waiting.iter().for_each(|mut client| client.write_all(b"late").unwrap());
                stop.stop();
                for client in waiting {
                    assert_eq!(io::read_to_string(client).unwrap(), "late");
                }
                assert_eq!(io::read_to_string(idle).unwrap(), "");
            },
        );
        assert!(stopped.is_clean(), "{stopped}");
    });
}

#[test]
fn a_stop_that_cancels_a_child_of_the_service_is_not_clean() {
    with_real_backends(|builder| {
        let serve = |server: Server| {
            server.serve_with(async |acceptor, service| {
                service.spawn("stuck", async { Ok(sleep(Duration::MAX).await?) });
                acceptor.serve(echo).await
            })
        };
        let stopped = with_clients(two_cores(builder).grace(SHORT), serve, |_, _| {});
        assert!(stopped.forced == 0 && !stopped.is_clean(), "{stopped}");
    });
}

#[test]
fn the_end_of_the_grace_period_cancels_what_is_left() {
    for skip in [false, true] {
        with_real_backends(|builder| {
            let reasons = Mutex::new(Vec::new());
            let handler = async |stream: TcpStream, connection: Connection<'_>| {
                let error = echo(stream, connection).await.unwrap_err();
                reasons.lock().unwrap().push(Cancelled::from_io(&error).map(|why| why.reason()));
                Err(error)
            };
            let server = two_cores(builder).grace(if skip { Duration::MAX } else { SHORT });
            let stopped = with_clients(
                server,
                |server| server.serve(handler),
                |addr, stop| {
                    let clients = Vec::from_iter((0..5).map(|_| served(addr)));
                    if skip {
                        stop.stop_now()
                    } else {
                        stop.stop()
                    }
                    for client in clients {
                        assert_eq!(io::read_to_string(client).unwrap(), "");
                    }
                },
            );
            assert_eq!(reasons.into_inner().unwrap(), [Some(Reason::Shutdown); 5]);
            assert_eq!(stopped.forced, 5);
            assert!(skip || stopped.drained_in >= SHORT);
        });
    }
}

#[test]
fn the_report_names_what_overran_and_what_is_stuck() {
    static LOOKUPS: ThreadPool = ThreadPool::new("lookups", 8);
    with_real_backends(|builder| {
        let (meet, met) = mpsc::sync_channel(0);
        let met = Mutex::new(Some(met));
        let handler = async |stream: TcpStream, _: Connection<'_>| {
            let met = met.lock().unwrap().take().unwrap();
            let mut job = pin!(LOOKUPS.run_abandonable("hung", SHORT, move |_| met.iter().count()));
            assert!(poll_once(job.as_mut()).await.is_pending());
            meet.send(()).unwrap();
            let flush = async {
                stream.send_all(b"a").await?;
                Ok(sleep(Duration::MAX).await?)
            };
            shield("flush", SHORT, flush).await
        };
        let server = two_cores(builder).grace(SHORT);
        let clients = |addr, _: &_| connect(addr).read_exact(&mut [0]).unwrap();
        let stopped = with_clients(server, |server| server.serve(handler), clients);
        let ([stuck], [overrun]) = (&*stopped.abandoned, &*stopped.reports) else {
            panic!("{stopped}")
        };
        assert_eq!((stuck.path(), overrun.kind()), (&["hung"][..], ReportKind::Overrun));
        assert_eq!(overrun.path().last(), Some(&"flush"));
        assert!(stopped.forced == 1 && stopped.joined_in >= SHORT * 2, "{stopped}");
    });
}

#[test]
fn handlers_borrow_what_each_core_set_up() {
    with_real_backends(|builder| {
        let (total, after) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let serve = |server: Server| {
            server.serve_with(async |acceptor, service| {
                let count = Cell::new(0);
                service.spawn_background("admin", async { Ok(sleep(Duration::MAX).await?) });
                let handler = async |stream: TcpStream, connection: Connection<'_>| {
                    count.update(|count| count + 1);
                    service.spawn("audit", async {
                        yield_now().await?;
                        Ok(after.fetch_add(1, SeqCst))
                    });
                    echo(stream, connection).await
                };
                acceptor.serve(handler).await?;
                total.fetch_add(count.get(), SeqCst);
                Ok(())
            })
        };
        let clients = |addr, _: &_| (0..20).for_each(|_| drop(served(addr)));
        assert!(with_clients(two_cores(builder), serve, clients).is_clean());
        assert_eq!((total.into_inner(), after.into_inner()), (20, 20));
    });
}

#[test]
fn a_failure_of_set_up_on_one_core_ends_the_server() {
    with_real_backends(|builder| {
        let ended = two_cores(builder).serve_with(async |acceptor, _| match core_index() {
            Some(0) => acceptor.serve(echo).await,
            _ => Err(io::ErrorKind::NotFound.into()),
        });
        assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::NotFound);
    });
}

#[test]
fn a_server_can_be_stopped_before_it_starts_and_refuses_a_limit_of_zero() {
    fn is_send<T: Send + Sync>(value: T) -> T {
        value
    }
    with_real_backends(|builder| {
        for (stop, is_clean) in [(StopHandle::stop as fn(&_), true), (StopHandle::stop_now, false)]
        {
            let server = is_send(two_cores(builder.clone()));
            stop(&is_send(server.stop_handle()));
            let stopped = is_send(server.serve(echo).unwrap());
            assert_eq!((stopped.forced, stopped.is_clean()), (0, is_clean), "{stopped}");
        }
        let refused = two_cores(builder).max_connections(0).serve(echo).unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::InvalidInput);
    });
}

#[test]
fn a_connection_that_fails_at_the_stop_does_not_cost_those_behind_it() {
    let mut errors = [libc::EPROTO, libc::ECONNABORTED].into_iter();
    ringfence_testkit::intercept(
        &[libc::SYS_accept4],
        |_| errors.next(),
        || {
            let runtime = ringfence::Runtime::builder().driver(ringfence::Driver::Epoll);
            let server = two_cores(runtime);
            let mut client = connect(server.local_addr());
            client.write_all(b"late").unwrap();
            client.shutdown(net::Shutdown::Write).unwrap();
            server.stop_handle().stop();
            server.serve(echo).unwrap();
            assert_eq!(io::read_to_string(client).unwrap(), "late");
        },
    );
}

#[test]
fn the_failed_cleanup_of_a_connection_is_reported_and_its_other_errors_are_not() {
    ringfence_testkit::with_every_backend(|builder| {
        let (tell, told) = std::sync::mpsc::channel();
        let builder = builder.on_report(move |report| tell.send(report.to_string()).unwrap());
        ringfence_testkit::run(&builder, async {
            let (listener, handled) =
                (TcpListener::bind(ANY_PORT).unwrap(), std::cell::Cell::new(0));
            let handler = async |_: TcpStream, _: ringfence_net::Connection<'_>| {
                let saving = ringfence::scope("save").fail_fast(async |s| {
                    if handled.replace(handled.get() + 1) == 0 {
                        return Err(io::Error::other("the peer's fault"));
                    }
                    s.defer("flush", LONG, async { Err(io::Error::other("disk full")) });
                    Ok(())
                });
                Ok(saving.await?)
            };
            let serving = ringfence::scope("test").fail_fast(async |s| {
                s.spawn_background("server", ringfence_net::accept_loop(&listener, 8, handler));
                for _ in 0..2 {
                    TcpStream::connect(listener.local_addr()?).await?.recv(s.pool()).await?;
                }
                Ok(())
            });
            serving.await.unwrap();
        });
        let told = Vec::from_iter(told.try_iter());
        assert!(matches!(&told[..], [only] if only.ends_with("\"disk full\"")), "{told:?}");
    });
}
