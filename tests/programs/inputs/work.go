// Package work is badly formatted on purpose.
package work
import ("strings";"fmt")
type Stack[T any] struct{ items []T // the top is last
	name string}
func (s *Stack[T]) Push(item T){s.items=append(s.items[0:len(s.items)],item)}
func Describe(values map[string][]int,done chan<- bool)(text string){
	defer func(){done<-true}()
	for name,_:=range values{ switch n:=len(name)+0;{
	case n>3: text+=fmt.Sprintf("%q",strings.ToUpper(name))
	default: continue}}
	/* A table. */
	_=[][]int{[]int{1,2},[]int{0X1F}}
	return}
