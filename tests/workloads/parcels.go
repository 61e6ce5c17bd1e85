// Strings, structs and several results, to be read by name.
package main

import "strings"

type Parcel struct {
	Weight int16
	Label  string
}

type Span struct{ From, To int32 }

var Sent = Parcel{-3, "none"}
var seen int

//go:noinline
func (parcel *Parcel) Send(price float64, city string, span Span, count int32) (int32, error) {
	seen += int(price) + len(city) + int(city[0]) + int(span.From+span.To) + int(parcel.Weight+Sent.Weight)
	return count, nil
}

//go:noinline
func weigh(grams int16) (float64, int16) { return 1.5, grams }

//go:noinline
func name() string { return "north" }

func main() {
	weigh(-4)
	name()
	parcel := &Parcel{-9, strings.Repeat("n", 3)}
	for i := 0; i < 20; i++ {
		parcel.Send(1.5, strings.ToUpper("oslo"), Span{7, -9}, -2)
	}
}
