// Calls that grow their stacks, change threads and panic. It prints the time that it measured around its naps.
package main

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

type Conn struct{ sent int }
type PooledConn struct{}
type Size struct{ a, b int }

var served = 12345

//go:noinline
func (c *Conn) Write(text string, times int) (int, error) {
	if times > 3 {
		return 0, errors.New("too often")
	}
	return len(text) * times, nil
}

//go:noinline
func (p *PooledConn) Write(n int) int { return n + 1 }

// Through an interface, this is called by way of a wrapper.
//
//go:noinline
func (s Size) Area() int { return s.a * s.b }

//go:noinline
func First[T any](items []T) T { return items[0] }

//go:noinline
func greeting(n int) string { return "hello, world"[:n] }

//go:noinline
func fill(room []byte, n int) int { room[n] = 1; return len(room) }

// Its frame is larger than a new goroutine's whole stack, and each level moves the stack again.
//
//go:noinline
func grows(depth int) int {
	var room [9000]byte
	if depth > 0 {
		return grows(depth-1) + fill(room[:], depth)
	}
	runtime.Gosched()
	return 0
}

//go:noinline
func naps() { time.Sleep(20 * time.Millisecond) }

//go:noinline
func panics(n int) int { return 100 / (n % 4) }

//go:noinline
func recovers(n int) (result int) {
	defer func() { recover() }()
	return panics(n)
}

var shapes = []interface{ Area() int }{Size{2, 3}}

func main() {
	var group sync.WaitGroup
	var napped int64
	for i := 0; i < 40; i++ {
		group.Add(1)
		go func(n int) {
			defer group.Done()
			grows(4)
			began := time.Now()
			naps()
			atomic.AddInt64(&napped, int64(time.Since(began)))
			recovers(n)
			new(Conn).Write("abcdefgh"[:2+n%2], 1+n%4)
			new(PooledConn).Write(n)
			shapes[0].Area()
			First([]int{n})
			First([]string{greeting(5)})
		}(i)
	}
	group.Wait()
	served += len(shapes)
	fmt.Println(napped)
}
